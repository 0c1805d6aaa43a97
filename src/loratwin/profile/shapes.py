"""A model's shape, from its Hugging Face `config.json`."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from loratwin.errors import InputError
from loratwin.files import MAX_DOCUMENT_BYTES, first_problem, read_bytes
from loratwin.profile.memory import ModelShape

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_NOT_DENSE_DECODERS = {
    "a mixture of experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "a model with latent attention": ("kv_lora_rank",),
    "a state-space or hybrid model": ("state_size", "mamba_d_state", "linear_num_key_heads"),
    "an encoder-decoder": ("is_encoder_decoder",),
    "a multimodal model": ("vision_config", "audio_config", "text_config"),
}


def read_model_config(path_or_dir: str | Path) -> dict[str, Any]:
    path = Path(path_or_dir)
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(read_bytes(path, MAX_DOCUMENT_BYTES))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Give a config.json.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no keys. Give a model's config.json.")
    return config


def shape_of(config: dict[str, Any], name: str) -> ModelShape:
    _require_dense_decoder(config, name)

    def size(*keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if config.get(key) is not None), keys[0])
        value = default if config.get(key) is None else config[key]
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise InputError(f"{name}: {key} is {value}. Give a whole number in its config.json.")
        return value

    hidden_size = size("hidden_size", "n_embd")
    heads = size("num_attention_heads", "n_head")
    try:
        return ModelShape(
            name=name,
            layers=size("num_hidden_layers", "n_layer"),
            hidden_size=hidden_size,
            intermediate_size=size(
                "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden_size
            ),
            heads=heads,
            kv_heads=size("num_key_value_heads", default=1 if config.get("multi_query") else heads),
            head_size=size("head_dim", default=hidden_size // heads),
            vocab_size=size("vocab_size"),
            tied_embeddings=config.get("tie_word_embeddings", False),
            dtype_bytes=_DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2),
        )
    except ValidationError as error:
        raise InputError(f"{name}: {first_problem(error)}. Mend its config.json.") from error


def _require_dense_decoder(config: dict[str, Any], name: str) -> None:
    architectures = config.get("architectures")
    architecture = (
        str(architectures[0]) if architectures and isinstance(architectures, list) else ""
    )
    kinds = [kind for kind, keys in _NOT_DENSE_DECODERS.items() if any(map(config.get, keys))]
    if architecture and not architecture.endswith(("ForCausalLM", "LMHeadModel")):
        kinds.append("not a text generator")
    if kinds:
        label = f"{name} ({architecture})" if architecture else name
        raise InputError(f"{label} is {kinds[0]}. Give a dense decoder, such as Llama or Qwen2.5.")
