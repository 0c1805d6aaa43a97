"""A model's `config.json`, from disk or from the Hugging Face Hub."""

import os
import re
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

from loratwin.errors import InputError
from loratwin.files import MAX_DOCUMENT_BYTES
from loratwin.profile.shapes import read_model_config
from loratwin.progress import note

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TIMEOUT_S = 20


def find_model_config(source: str) -> dict[str, Any]:
    """Only a name of the form owner/model, which is no path here, goes to the network."""
    path = Path(source).expanduser()
    is_path = path.exists() or path.parent.is_dir() or source.endswith(".json")
    if is_path or not _HUB_ID.fullmatch(source):
        return read_model_config(path)
    if os.environ.get("HF_HUB_OFFLINE", "0") not in ("", "0"):
        raise InputError(f"{source} is no path, and HF_HUB_OFFLINE is set. Give its config.json.")
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    request = urllib.request.Request(f"{endpoint}/{source}/resolve/main/config.json")
    if token := os.environ.get("HF_TOKEN"):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    note(f"Fetching {request.full_url}")
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as answer:
            content = answer.read(MAX_DOCUMENT_BYTES)
    except (OSError, HTTPException) as error:
        raise InputError(
            f"Cannot fetch {source} ({error}). Check the name, set HF_TOKEN for a gated model, "
            "or give its config.json."
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(content)
        return read_model_config(folder)
