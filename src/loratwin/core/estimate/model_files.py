"""Finding a model's `config.json`: built in, on disk, or on the Hugging Face Hub."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loratwin.core.errors import InputError
from loratwin.core.estimate.built_in import BUILT_IN, built_in
from loratwin.core.profile.shapes import read_model_config
from loratwin.core.progress import note

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# NVIDIA's ModelOpt keeps a model's quantisation here, and not in its config.
_QUANTIZATION_FILE = "hf_quant_config.json"


class ModelFiles(NamedTuple):
    name: str  # what `vllm serve` takes
    config: dict[str, Any]


ModelSource = str | Path | Mapping[str, Any] | ModelFiles


def find_model(source: ModelSource) -> ModelFiles:
    """Only a name of the form owner/model, which is no path here, goes to the network."""
    if found := find_model_here(source):
        return found
    path, name = Path(str(source)).expanduser(), str(source)
    if HUB_ID.fullmatch(name) and not (path.parent.is_dir() or name.endswith(".json")):
        return ModelFiles(name, _from_hub(name))
    raise InputError(
        f"Cannot read the model {name!r}: there is no such file or folder. Give a config.json, "
        f"its folder, a Hub id, or one of: {', '.join(BUILT_IN)}."
    )


def find_model_here(source: ModelSource) -> ModelFiles | None:
    """Without the network."""
    if isinstance(source, ModelFiles):
        return source
    if isinstance(source, Mapping):
        return ModelFiles(str(source.get("_name_or_path") or "model"), dict(source))
    path = Path(source).expanduser()
    config_path = path / "config.json" if path.is_dir() else path
    if not config_path.exists() and (entry := built_in(str(source))):
        return ModelFiles(*entry)
    if not (str(source) and path.exists()):
        return None
    config = read_model_config(config_path)
    if config_path.name != "config.json":
        return ModelFiles(str(path), config)
    folder = config_path.parent
    if (folder / _QUANTIZATION_FILE).is_file():
        config = _with_quantization(config, folder / _QUANTIZATION_FILE)
    return ModelFiles(str(folder), config)


def _with_quantization(config: dict[str, Any], path: str | Path) -> dict[str, Any]:
    if config.get("quantization_config"):
        return config
    return config | {"quantization_config": read_model_config(path) | {"quant_method": "modelopt"}}


def _from_hub(name: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    note(f"Looking up {name} on the Hugging Face Hub, or in its cache.")
    try:
        config = read_model_config(hf_hub_download(name, "config.json"))
        try:
            return _with_quantization(config, hf_hub_download(name, _QUANTIZATION_FILE))
        except EntryNotFoundError:
            return config
    except InputError:
        raise
    except Exception as error:  # its HTTP client's errors share no narrower base
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InputError(
            f"Cannot fetch {name} ({reason}). Check the name, the connection and HF_HUB_OFFLINE; "
            "for a gated model, run `hf auth login` or set HF_TOKEN; or give its config.json."
        ) from error
