"""The models that can be profiled by name. With dummy weights, a shape is all that vLLM needs."""

import os
from pathlib import Path
from typing import Any

from loratwin.core.errors import InputError
from loratwin.core.estimate import built_in
from loratwin.core.profile import ModelShape
from loratwin.core.profile.shapes import read_model_config, shape_of

BUILT_IN: dict[str, dict[str, Any]] = {
    f"qwen2.5-{size}b": built_in.BUILT_IN[f"qwen2.5-{size}b"][1] for size in (7, 3, 1.5, 0.5)
}
# Small enough for one CPU core to take a step in about the time that a GPU takes for 7B.
BUILT_IN["micro"] = BUILT_IN["qwen2.5-0.5b"] | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "vocab_size": 1024,
}
# The weights, 64 slots of rank 32 and a useful KV cache fit from this much memory.
_LEAST_MEMORY_GIB = {"qwen2.5-7b": 38, "qwen2.5-3b": 21, "qwen2.5-1.5b": 14}


def default_model(memory_gib: float) -> str:
    fitting = (name for name, least_gib in _LEAST_MEMORY_GIB.items() if memory_gib >= least_gib)
    return next(fitting, "qwen2.5-0.5b")


def model_config(model: str) -> dict[str, Any]:
    if model.lower() in BUILT_IN:
        return BUILT_IN[model.lower()]
    if not Path(model).expanduser().exists():
        raise InputError(
            f"Unknown model {model!r}. Give a config.json, its folder, or one of: "
            f"{', '.join(BUILT_IN)}."
        )
    return read_model_config(Path(model).expanduser())


def model_folder(model: str) -> Path:
    # Not resolve(): in the Hub's cache, a config.json is a link to a blob in another folder.
    path = Path(os.path.normpath(Path(model).expanduser().absolute()))
    return path if path.is_dir() else path.parent


def model_shape(model: str) -> ModelShape:
    name = model.lower() if model.lower() in BUILT_IN else model_folder(model).name
    return shape_of(model_config(model), name)
