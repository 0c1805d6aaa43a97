"""The profiled model: its config, and the sizes of its weights and of its random adapters."""

import os
from pathlib import Path
from typing import Any

from loratwin.core.errors import InputError
from loratwin.core.estimate.architecture import Architecture
from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.estimate.config_keys import text_side
from loratwin.core.estimate.gpu_memory import GIB
from loratwin.core.estimate.model_files import find_model_here
from loratwin.core.estimate.read_config import read_architecture
from loratwin.core.profile import ModelShape
from loratwin.core.profile.shapes import decoder_shape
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
        f"{', '.join(BUILT_IN)}."
    )


def model_folder(model: str) -> Path | None:
    """None for a built-in model."""
    # Not resolve(): in the Hub's cache, a config.json is a link to a blob in another folder.
    path = Path(os.path.normpath(Path(model).expanduser().absolute()))
    config = path / "config.json" if path.is_dir() else path
    return config.parent if model.lower() != "micro" and config.exists() else None


def model_shape(model: str) -> ModelShape:
    """It refuses a model that the estimate does not understand."""
    return decoder_shape(text_side(model_config(model)), _architecture(model).shape.name)


def model_json(model: str) -> dict[str, Any] | None:
    """What a testbed keeps of a model whose shape does not tell all its layers."""
    own = _architecture(model)
    plain = Architecture.dense(own.shape)
    is_plain = (own.attention, own.mlps, own.states) == (plain.attention, plain.mlps, ())
    return None if is_plain else model_config(model)


def has_state(model: str) -> bool:
    return bool(_architecture(model).states)


def weights_gib(settings: ProfilingSettings) -> float:
    """Without quantisation, and over all GPUs."""
    model = _architecture(settings.model)
    weights = sum(each.layers * each.experts * each.weights for each in model.linears())
    weights += model.vocabulary_tables * model.shape.vocab_size * model.shape.hidden_size
    return (weights + model.tower_weights) * _dtype_bytes(settings) / GIB


def adapter_tensor_bytes(settings: ProfilingSettings, rank: int) -> list[int]:
    """The A and B matrices of every linear layer but the experts."""
    return [
        width * rank * _dtype_bytes(settings)
        for linear in _architecture(settings.model).linears()
        for output in linear.outputs * linear.layers * (linear.experts == 1)
        for width in (linear.inputs, output)
    ]


def _architecture(model: str) -> Architecture:
    folder = model_folder(model)
    name = folder.name if folder else model if "/" in model else model.lower()
    return read_architecture(model_config(model), name)


def _dtype_bytes(settings: ProfilingSettings) -> int:
    """On a GPU, vLLM serves even a float32 model in 16 bits unless told otherwise."""
    dtype = settings.flags.get("--dtype", "float32" if settings.device == "cpu" else "auto")
    return 4 if dtype in ("float", "float32") else 2
