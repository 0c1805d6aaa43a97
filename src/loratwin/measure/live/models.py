"""The profiled model: its config, and the sizes of its weights and of its random adapters."""

import os
from pathlib import Path
from typing import Any

from loratwin.core.errors import InputError
from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.estimate.gpu_memory import GIB
from loratwin.core.estimate.model_files import find_model_here
from loratwin.core.profile import ModelShape
from loratwin.core.profile.shapes import has_experts, shape_of, weight_bytes
from loratwin.measure.live.settings import ProfilingSettings

# Small enough for one CPU core to take a step in about the time that a GPU takes for 7B.
MICRO = BUILT_IN["qwen2.5-0.5b"][1] | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "vocab_size": 1024,
}
# The weights, 64 slots of rank 32 and a useful KV cache fit from this much memory.
_LEAST_MEMORY_GIB = {"qwen2.5-7b": 38, "qwen2.5-3b": 21, "qwen2.5-1.5b": 14, "qwen2.5-0.5b": 0}
DEFAULT_MODELS = (*_LEAST_MEMORY_GIB, "micro")


def default_model(memory_gib: float) -> str:
    return next(name for name, least_gib in _LEAST_MEMORY_GIB.items() if memory_gib >= least_gib)


def model_config(model: str) -> dict[str, Any]:
    if model.lower() == "micro":
        return MICRO
    if files := find_model_here(model):
        return files.config
    raise InputError(
        f"Unknown model {model!r}. Give a config.json, its folder, or one of: micro, "
        f"{', '.join(name for name, (_, its) in BUILT_IN.items() if not has_experts(its))}."
    )


def model_folder(model: str) -> Path | None:
    """None for a built-in model."""
    # Not resolve(): in the Hub's cache, a config.json is a link to a blob in another folder.
    path = Path(os.path.normpath(Path(model).expanduser().absolute()))
    config = path / "config.json" if path.is_dir() else path
    return config.parent if model.lower() != "micro" and config.exists() else None


def model_shape(model: str) -> ModelShape:
    folder = model_folder(model)
    name = folder.name if folder else model if "/" in model else model.lower()
    return shape_of(model_config(model), name)


def weights_gib(settings: ProfilingSettings) -> float:
    """Without quantisation, and over all GPUs."""
    shape = model_shape(settings.model).model_copy(update={"dtype_bytes": _dtype_bytes(settings)})
    return weight_bytes(shape, _is_gated(settings)) / GIB


def adapter_tensor_bytes(settings: ProfilingSettings, rank: int) -> list[int]:
    """The A and B matrices of every linear layer."""
    shape = model_shape(settings.model)
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    mlp = [shape.intermediate_size] * (3 if _is_gated(settings) else 2)
    # One side of each linear layer is the hidden size, and these are the other sides.
    sides = [queries, keys, keys, queries, *mlp]
    widths = sides + [shape.hidden_size] * len(sides)
    return [width * rank * _dtype_bytes(settings) for width in widths] * shape.layers


def _dtype_bytes(settings: ProfilingSettings) -> int:
    """On a GPU, vLLM serves even a float32 model in 16 bits unless told otherwise."""
    dtype = settings.flags.get("--dtype", "float32" if settings.device == "cpu" else "auto")
    return 4 if dtype in ("float", "float32") else 2


def _is_gated(settings: ProfilingSettings) -> bool:
    config = model_config(settings.model)
    return config.get("hidden_act") == "silu" or str(config.get("model_type")).startswith("gemma")
