"""Built-in model shapes. With dummy weights, a shape is all that vLLM needs."""

from pathlib import Path
from typing import Any

from loratwin.errors import InputError
from loratwin.profile import ModelShape
from loratwin.profile.shapes import read_model_config, shape_of


def _qwen(layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "torch_dtype": "bfloat16",
    }


BUILT_IN: dict[str, dict[str, Any]] = {
    "qwen2.5-7b": _qwen(28, 3584, 18944, 28, 4)
    | {"vocab_size": 152064, "tie_word_embeddings": False},
    "qwen2.5-3b": _qwen(36, 2048, 11008, 16, 2),
    "qwen2.5-1.5b": _qwen(28, 1536, 8960, 12, 2),
    "qwen2.5-0.5b": _qwen(24, 896, 4864, 14, 2),
    # Small enough for one CPU core to take a step in about the time that a GPU takes for 7B.
    "micro": _qwen(2, 128, 256, 2, 2)
    | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1024},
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
    path = Path(model).expanduser().absolute()
    return path if path.is_dir() else path.parent


def model_shape(model: str) -> ModelShape:
    name = model.lower() if model.lower() in BUILT_IN else model_folder(model).name
    return shape_of(model_config(model), name)
