"""A model's `config.json`, from disk or from the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any

from loratwin.errors import InputError
from loratwin.profile.shapes import read_model_config
from loratwin.progress import note

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_model_config(source: str) -> dict[str, Any]:
    """Only a name of the form owner/model, which is no path here, goes to the network."""
    path = Path(source).expanduser()
    is_path = path.exists() or path.parent.is_dir() or source.endswith(".json")
    if is_path or not _HUB_ID.fullmatch(source):
        return read_model_config(path)

    from huggingface_hub import hf_hub_download

    note(f"Looking up {source} on the Hugging Face Hub, or in its cache.")
    try:
        downloaded = hf_hub_download(source, "config.json")
    except Exception as error:  # its HTTP client's errors share no narrower base
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InputError(
            f"Cannot fetch {source} ({reason}). Check the name, the connection and HF_HUB_OFFLINE; "
            "for a gated model, run `hf auth login` or set HF_TOKEN; or give its config.json."
        ) from error
    return read_model_config(downloaded)
