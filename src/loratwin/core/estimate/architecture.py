"""A decoder's layers as one GPU of a server holds them, read from its `config.json`."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from loratwin.core.errors import InputError
from loratwin.core.profile import ModelShape
from loratwin.core.profile.shapes import EXPERTS_KEYS, config_size, decoder_shape, require_decoder

# Families whose checkpoints hold q, k and v in one matrix, or gate and up, and those with no gate.
_FUSED_QKV, _FUSED_GATE, _UNGATED = ("phi3",), ("phi3", "glm4"), ("phi", "starcoder2")
# What the families without a gate call their modules.
_OTHER_NAMES = {
    "o_proj": ("dense",),
    "gate_up_proj": ("fc1", "c_fc"),
    "down_proj": ("fc2", "c_proj"),
}
_DENSE = (
    "cohere gemma gemma2 gemma3 gemma4 glm4 granite llama ministral ministral3 mistral olmo2 phi "
    "phi3 qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_vl seed_oss smollm3 starcoder2"
)
_WITH_EXPERTS = "glm4_moe gpt_oss granitemoe llama4 mixtral olmoe phimoe qwen2_moe qwen3_moe"
FAMILIES = (*_DENSE.split(), *_WITH_EXPERTS.split(), "qwen3_vl_moe")
# Published configs leave out the values that the family's own code defaults to.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **{family: {"tie_word_embeddings": True} for family in ("cohere", "gemma4", "starcoder2")},
    **{family: {"tie_word_embeddings": True, "head_dim": 256} for family in ("gemma", "gemma2")},
    "gemma3": {
        "tie_word_embeddings": True,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
    },
}
# Where a config has no `layer_types`, one layer in this many sees the whole context.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3": 6, "llama4": 4}


class Attention(NamedTuple):
    """Layers with alike attention. A window of 0 is the whole context."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    window_tokens: int = 0

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    def on_one_of(self, gpus: int) -> "Attention":
        """Each GPU has at least one KV head, so with many GPUs they hold copies."""
        return self._replace(heads=self.heads // gpus, kv_heads=math.ceil(self.kv_heads / gpus))


class Mlp(NamedTuple):
    """Layers with alike MLPs. A token passes through `per_token` of the `experts`."""

    layers: int
    size: int
    experts: int = 1
    per_token: int = 1


class Linear(NamedTuple):
    """One of vLLM's linear modules. LoRA has a pair of matrices for each of its outputs."""

    name: str
    layers: int
    inputs: int
    outputs: tuple[int, ...]
    experts: int = 1
    per_token: int = 1

    @property
    def weights(self) -> int:
        """In one layer, and in one expert."""
        return self.inputs * sum(self.outputs)

    @property
    def lora_values(self) -> int:
        """Of its adapter's matrices at rank 1, in one layer and one expert."""
        return len(self.outputs) * self.inputs + sum(self.outputs)

    @property
    def stored_names(self) -> tuple[str, ...]:
        """Of its outputs, in a checkpoint or an adapter."""
        parts = {3: ("q_proj", "k_proj", "v_proj"), 2: ("gate_proj", "up_proj")}
        return parts.get(len(self.outputs), (self.name, *_OTHER_NAMES.get(self.name, ())))

    @property
    def has_split_inputs(self) -> bool:
        """Tensor parallelism splits this one's inputs, and the outputs of the others."""
        return self.name in ("o_proj", "down_proj")


@dataclass(frozen=True)
class Architecture:
    shape: ModelShape
    family: str
    attention: tuple[Attention, ...]
    mlps: tuple[Mlp, ...]
    max_model_len: int | None = None
    rotary_values: int = 0  # the table of positions, which every GPU holds whole
    tower_weights: int = 0  # of the vision and audio encoders

    @classmethod
    def dense(cls, shape: ModelShape, family: str = "llama") -> "Architecture":
        attention = Attention(shape.layers, shape.heads, shape.kv_heads, shape.head_size)
        return cls(shape, family, (attention,), (Mlp(shape.layers, shape.intermediate_size),))

    @property
    def has_experts(self) -> bool:
        return any(mlp.experts > 1 for mlp in self.mlps)

    def linears(self, gpus: int = 1) -> list[Linear]:
        hidden, linears = self.shape.hidden_size, []
        layers_by_kind: Counter[Attention] = Counter()
        for each in self.attention:  # a window does not change a layer's matrices
            layers_by_kind[each.on_one_of(gpus)._replace(layers=0, window_tokens=0)] += each.layers
        for group in (kind._replace(layers=layers) for kind, layers in layers_by_kind.items()):
            qkv = (group.query_width, group.kv_width, group.kv_width)
            outputs: tuple[int, ...] = (sum(qkv),) if self.family in _FUSED_QKV else qkv
            linears.append(Linear("qkv_proj", group.layers, hidden, outputs))
            linears.append(Linear("o_proj", group.layers, group.query_width, (hidden,)))
        for mlp in self.mlps:
            size, routing = mlp.size // gpus, (mlp.experts, mlp.per_token)
            up = (size,) * (1 if self.family in _UNGATED else 2)
            outputs = (sum(up),) if self.family in _FUSED_GATE else up
            linears.append(Linear("gate_up_proj", mlp.layers, hidden, outputs, *routing))
            linears.append(Linear("down_proj", mlp.layers, size, (hidden,), *routing))
        return linears


def text_side(config: dict[str, Any]) -> dict[str, Any]:
    """The decoder's keys, with its family's defaults. `model_type` is the family."""
    inner = config.get("text_config")
    text = dict(inner) if isinstance(inner, dict) else dict(config)
    family = str(text.get("model_type") or config.get("model_type")).removesuffix("_text")
    if "tie_word_embeddings" in config:
        text.setdefault("tie_word_embeddings", config["tie_word_embeddings"])
    given = {key: value for key, value in text.items() if value is not None}
    return _DEFAULTS.get(family, {}) | given | {"model_type": family}


def read_architecture(config: dict[str, Any], name: str) -> Architecture:
    """Of a multimodal model, the text side, with the weights of the other towers."""
    text = text_side(config)
    family = text["model_type"]
    require_decoder(config | text, name)
    if family not in FAMILIES or text.get("hidden_size_per_layer_input"):
        raise InputError(
            f"{name} is of type {family[:40]!r}, which loratwin cannot estimate. It knows: "
            f"{', '.join(sorted(FAMILIES))}. Measure it with loratwin profile."
        )
    shape = decoder_shape(text, name).model_copy(update={"dtype_bytes": 2})
    longest, rotary_positions = _positions(
        text, family, name, is_multimodal="text_config" in config
    )
    towers = [config.get(key) for key in ("vision_config", "audio_config")]
    return Architecture(
        shape,
        family,
        _attention(text, family, shape),
        _mlps(text, family, shape),
        longest,
        rotary_positions * shape.head_size,
        sum(_tower_weights(tower, name) for tower in towers if isinstance(tower, dict)),
    )


def _attention(text: dict[str, Any], family: str, shape: ModelShape) -> tuple[Attention, ...]:
    layers, name = shape.layers, shape.name
    window = config_size(text, name, "sliding_window", "attention_chunk_size", default=0, least=0)
    if isinstance(kinds := text.get("layer_types"), list):
        windowed = sum(kind != "full_attention" for kind in kinds[:layers])
    elif family in _FULL_ATTENTION_EVERY:
        every = _FULL_ATTENTION_EVERY[family]
        windowed = layers - layers // config_size(
            text, name, "sliding_window_pattern", default=every
        )
    elif family.startswith("qwen"):
        first = config_size(text, name, "max_window_layers", default=layers, least=0)
        windowed = max(0, layers - first) * bool(text.get("use_sliding_window"))
    else:
        windowed = layers
    windowed *= window > 0
    full = Attention(
        layers - windowed,
        shape.heads,
        config_size(text, name, "num_global_key_value_heads", default=shape.kv_heads),
        config_size(text, name, "global_head_dim", default=shape.head_size),
    )
    sliding = Attention(windowed, shape.heads, shape.kv_heads, shape.head_size, window)
    return tuple(group for group in (full, sliding) if group.layers)


def _mlps(text: dict[str, Any], family: str, shape: ModelShape) -> tuple[Mlp, ...]:
    def size(*keys: str, default: int | None = None, least: int = 1) -> int:
        return config_size(text, shape.name, *keys, default=default, least=least)

    layers, wide = shape.layers, shape.intermediate_size
    experts = size(*EXPERTS_KEYS, default=0, least=0)
    if experts < 2:
        return (Mlp(layers, wide),)
    per_token = size("num_experts_per_tok", "experts_per_token", "top_k_experts")
    if per_token > experts or experts > 2**14:
        raise InputError(
            f"{shape.name} sends a token to {per_token:,} of {experts:,} experts. "
            "Mend its config.json."
        )
    expert_size = size("moe_intermediate_size", default=wide)
    dense_first = size("first_k_dense_replace", default=0, least=0)
    if isinstance(listed := text.get("mlp_only_layers"), list):
        dense_first += len(listed)
    every = size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    sparse = max(0, layers // every - dense_first)
    shared_size = size("shared_expert_intermediate_size", default=0, least=0)
    shared_size += expert_size * size("n_shared_experts", default=0, least=0)
    shared_size += wide * (family in ("llama4", "gemma4"))
    groups = (
        Mlp(sparse, expert_size, experts, per_token),
        Mlp(sparse, shared_size),
        Mlp(layers - sparse, size("intermediate_size_mlp", default=wide)),
    )
    return tuple(group for group in groups if group.layers and group.size)


def _positions(
    text: dict[str, Any], family: str, name: str, is_multimodal: bool
) -> tuple[int | None, int]:
    """The longest `max_model_len` that vLLM allows, and the rows of its table of positions."""
    positions = config_size(text, name, "max_position_embeddings", default=0, least=0)
    scaling = text.get("rope_scaling") or text.get("rope_parameters")
    scaling = scaling if isinstance(scaling, dict) else {}
    kind, factor = scaling.get("rope_type") or scaling.get("type"), scaling.get("factor", 1)
    if not (isinstance(factor, int | float) and 0 < factor <= 2**16):
        raise InputError(f"{name}: the rope factor is {factor}. Give a number in its config.json.")
    if family == "gemma3":  # its multimodal sizes stretch the table eightfold, but not the limit
        return positions, positions * (1 + (8 if is_multimodal else 1))
    if kind == "yarn":
        key = "original_max_position_embeddings"
        positions = config_size(scaling, name, key, default=positions, least=0)
    if kind in ("yarn", "linear", "dynamic"):
        positions = int(positions * factor)
    return min(positions, 2**30) or None, positions


def _tower_weights(tower: dict[str, Any], name: str) -> int:
    hidden = config_size(tower, name, "embed_dim", "hidden_size", default=0, least=0)
    wide = config_size(tower, name, "intermediate_size", default=4 * hidden, least=0)
    layers = config_size(tower, name, "num_hidden_layers", "depth", default=0, least=0)
    is_gated = tower.get("model_type") in ("pixtral", "qwen2_5_vl", "gemma4_vision")
    return layers * hidden * (4 * hidden + (2 + is_gated) * wide)
