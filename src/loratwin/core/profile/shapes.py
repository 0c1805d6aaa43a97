"""A model's shape, and reading it from a `config.json`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from loratwin.core.errors import InputError
from loratwin.core.storage.files import Frozen, first_problem, read_json

# Far beyond any real model, and small enough that no product of them overflows.
_Count = Annotated[int, Field(ge=1, le=2**14)]
_Width = Annotated[int, Field(ge=1, le=2**24)]
_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
EXPERTS_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


class ModelShape(Frozen):
    """The main sizes of a decoder. `estimate.Architecture` has all its layers."""

    name: str
    layers: _Count
    hidden_size: _Width
    intermediate_size: _Width
    heads: _Count
    kv_heads: _Count
    head_size: _Count
    vocab_size: _Width
    tied_embeddings: bool = False
    dtype_bytes: int = Field(default=2, ge=1, le=8)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * self.dtype_bytes

    @property
    def pairs_per_token_of_work(self) -> float:
        """How many pairs of attention take as much arithmetic as one token's linear layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        weights = self.hidden_size * (attention + 3 * self.intermediate_size)
        return weights / (2 * self.heads * self.head_size)


def weight_bytes(shape: ModelShape) -> float:
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_size
    layer = shape.hidden_size * (attention + 3 * shape.intermediate_size)
    embeddings = shape.vocab_size * shape.hidden_size * (1 if shape.tied_embeddings else 2)
    return (shape.layers * layer + embeddings) * shape.dtype_bytes


def read_model_config(path_or_dir: str | Path) -> dict[str, Any]:
    path = Path(path_or_dir)
    path = path / "config.json" if path.is_dir() else path
    config = read_json(path, "Give a config.json.")
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no keys. Give a model's config.json.")
    return config


def config_of(shape: ModelShape, family: str = "llama") -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocab_size,
        "head_dim": shape.head_size,
        "tie_word_embeddings": shape.tied_embeddings,
    }


def has_experts(config: dict[str, Any]) -> bool:
    return any(map(config.get, EXPERTS_KEYS))


def config_size(
    config: dict[str, Any], name: str, *keys: str, default: int | None = None, least: int = 1
) -> int:
    """The value of the first of `keys` that the config has."""
    key = next((key for key in keys if config.get(key) is not None), keys[0])
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= 2**30:
        raise InputError(
            f"{name}: {key} is {repr(value)[:80]}. "
            f"Give a whole number from {least} in its config.json."
        )
    return value


def decoder_shape(config: dict[str, Any], name: str) -> ModelShape:
    size = partial(config_size, config, name)
    hidden_size = size("hidden_size", "n_embd", "n_embed")
    heads = size("num_attention_heads", "n_head")
    is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    try:
        return ModelShape(
            name=name,
            layers=size("num_hidden_layers", "n_layer", "num_layers"),
            hidden_size=hidden_size,
            intermediate_size=size(
                "intermediate_size",
                "ffn_dim",
                "ffn_hidden_size",
                "n_inner",
                default=4 * hidden_size,
            ),
            heads=heads,
            kv_heads=1
            if is_multi_query
            else size("num_key_value_heads", "num_kv_heads", default=heads),
            head_size=size("head_dim", "attention_head_dim", default=hidden_size // heads),
            vocab_size=size("vocab_size"),
            tied_embeddings=config.get("tie_word_embeddings", False),
            dtype_bytes=_DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2),
        )
    except ValidationError as error:
        raise InputError(f"{name}: {first_problem(error)}. Mend its config.json.") from error
