"""A decoder's layers, and the matrices of each that one GPU of a server holds."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from loratwin.core.profile import ModelShape

# A checkpoint may keep some of these parts unquantised.
Part = Literal["attention", "state", "convolution", "mlp", "shared_experts", "experts", "draft"]
Kind = Literal["dense", "experts", "hybrid", "latent"]
# Families whose checkpoints hold q, k and v in one matrix, or gate and up.
_FUSED_QKV, _FUSED_GATE = ("phi3",), ("phi3", "glm", "glm4", "granitemoehybrid")
# What checkpoints and adapters call the parts of vLLM's modules.
STORED_NAMES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "o_proj": ("dense", "out_proj"),
    "gate_up_proj": ("gate_proj", "up_proj", "fc1", "c_fc", "c_fc_0", "c_fc_1", "input_linear"),
    "down_proj": ("fc2", "c_proj", "output_linear"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class Linear(NamedTuple):
    """One of vLLM's linear modules. LoRA has a pair of matrices for each of its outputs."""

    name: str
    part: Part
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
        """vLLM takes an adapter for the whole of a module only if checkpoints store it whole."""
        is_packed = len(self.outputs) > 1 and self.name in ("qkv_proj", "gate_up_proj")
        return (self.name,) * (not is_packed) + STORED_NAMES.get(self.name, ())

    @property
    def has_split_inputs(self) -> bool:
        """Tensor parallelism splits this one's inputs, and the outputs of the others."""
        return self.name in ("o_proj", "down_proj", "out_proj")


class Latent(NamedTuple):
    """Keys and values are cached as one vector of `kv_rank`, beside the rotated part of a key."""

    query_rank: int
    kv_rank: int
    rotated_size: int
    # In so many layers, an index picks the `top_tokens` that attention then sees.
    index_layers: int = 0
    index_heads: int = 0
    index_size: int = 0
    top_tokens: int = 0


class Attention(NamedTuple):
    """Layers with alike attention. A window of 0 is the whole context."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window_tokens: int = 0
    is_gated: bool = False
    latent: Latent | None = None

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def cached_values(self) -> int:
        """For a token, in one layer."""
        if self.latent:
            return self.latent.kv_rank + self.latent.rotated_size
        return self.kv_heads * (self.head_size + self.value_size)

    def on_one_of(self, gpus: int) -> "Attention":
        """Each GPU has at least one KV head, so with many GPUs they hold copies."""
        return self._replace(heads=self.heads // gpus, kv_heads=math.ceil(self.kv_heads / gpus))

    def linears(self, hidden: int, is_fused: bool) -> list[Linear]:
        latent, queries = self.latent, self.query_width * (1 + self.is_gated)
        qkv = (queries, self.kv_heads * self.head_size, self.kv_heads * self.value_size)
        modules: list[tuple[str, int, int, tuple[int, ...]]]
        modules = [("qkv_proj", self.layers, hidden, (sum(qkv),) if is_fused else qkv)]
        if latent:
            spread = self.heads * (self.head_size - latent.rotated_size + self.value_size)
            rank, index = latent.query_rank, latent.index_heads * latent.index_size
            compressed = (rank, self.cached_values) if rank else (self.cached_values,)
            modules = [
                ("fused_qkv_a_proj", self.layers, hidden, compressed),
                ("q_b_proj" if rank else "q_proj", self.layers, rank or hidden, (queries,)),
                ("kv_b_proj", self.layers, latent.kv_rank, (spread,)),
                ("wq_b", latent.index_layers, rank or hidden, (index,)),
                ("wk", latent.index_layers, hidden, (latent.index_size + latent.index_heads,)),
            ]
        modules.append(("o_proj", self.layers, self.heads * self.value_size, (hidden,)))
        return [Linear(each[0], "attention", *each[1:]) for each in modules if each[1]]


class State(NamedTuple):
    """Layers with a recurrent state in place of a KV cache: Mamba 2, or gated delta nets."""

    layers: int
    heads: int
    head_size: int
    key_heads: int
    key_size: int
    convolution_tokens: int
    is_mamba: bool
    is_float32: bool = False
    is_fused: bool = False  # its checkpoint holds each input projection in one matrix

    @property
    def convolution_width(self) -> int:
        return self.heads * self.head_size + 2 * self.key_heads * self.key_size

    @property
    def values(self) -> int:
        """For a request, in one layer."""
        return self.heads * self.head_size * self.key_size

    def on_one_of(self, gpus: int) -> "State":
        return self._replace(heads=self.heads // gpus, key_heads=math.ceil(self.key_heads / gpus))

    def linears(self, hidden: int) -> list[Linear]:
        inner, keys = self.heads * self.head_size, self.key_heads * self.key_size
        inputs: dict[str, tuple[int, ...]] = {"in_proj": (inner, inner, keys, keys, self.heads)}
        if not self.is_mamba:
            inputs = {"in_proj_qkvz": (keys, keys, inner, inner), "in_proj_ba": (self.heads,) * 2}
        convolution = self.convolution_tokens, (self.convolution_width,)
        return [
            *(
                Linear(
                    name, "state", self.layers, hidden, (sum(sizes),) if self.is_fused else sizes
                )
                for name, sizes in inputs.items()
            ),
            Linear("conv1d", "convolution", self.layers, *convolution),
            Linear("out_proj", "state", self.layers, inner, (hidden,)),
        ]


class Mlp(NamedTuple):
    """Layers with alike MLPs. A token passes through `per_token` of the `experts`."""

    layers: int
    size: int
    part: Part = "mlp"
    experts: int = 1
    per_token: int = 1
    is_gated: bool = True
    latent_size: int = 0  # the experts work on a narrower copy of the stream

    def linears(self, hidden: int, gpus: int, is_fused: bool) -> list[Linear]:
        size, width = self.size // gpus, self.latent_size or hidden
        up, routing = (size,) * (1 + self.is_gated), (self.experts, self.per_token)
        up = (sum(up),) if is_fused else up
        narrowing = [
            Linear("fc1_latent_proj", "shared_experts", self.layers, hidden, (width,)),
            Linear("fc2_latent_proj", "shared_experts", self.layers, width, (hidden,)),
        ]
        return [
            Linear("gate_up_proj", self.part, self.layers, width, up, *routing),
            Linear("down_proj", self.part, self.layers, size, (width,), *routing),
            *narrowing * bool(self.latent_size),
        ]


@dataclass(frozen=True)
class Architecture:
    shape: ModelShape
    family: str
    attention: tuple[Attention, ...]
    mlps: tuple[Mlp, ...]
    states: tuple[State, ...] = ()
    max_model_len: int | None = None
    rotary_values: int = 0  # the table of positions, which every GPU holds whole
    tower_weights: int = 0  # of the vision and audio encoders
    tower_activations: int = 0  # values, at the largest image that it takes
    has_mtp: bool = False  # its checkpoint has a layer that drafts
    # A draft may first project the model's own states, of this width, and may use its vocabulary's
    # tables, so that it has fewer than these.
    taken_width: int = 0
    vocabulary_tables: int = 2

    @classmethod
    def dense(cls, shape: ModelShape, family: str = "llama") -> "Architecture":
        sizes = (shape.layers, shape.heads, shape.kv_heads, shape.head_size, shape.head_size)
        mlp, tables = Mlp(shape.layers, shape.intermediate_size), 2 - shape.tied_embeddings
        return cls(shape, family, (Attention(*sizes),), (mlp,), vocabulary_tables=tables)

    @property
    def has_experts(self) -> bool:
        return any(mlp.experts > 1 for mlp in self.mlps)

    @property
    def kind(self) -> Kind:
        """Models of one kind share their errors."""
        if self.states:
            return "hybrid"
        if any(each.latent for each in self.attention):
            return "latent"
        return "experts" if self.has_experts else "dense"

    @property
    def depth(self) -> float:
        """In pairs of a mixer and an MLP. Some families count each of the two as a layer."""
        mixers = [each.layers for each in self.attention] + [each.layers for each in self.states]
        return (sum(mixers) + sum(m.layers for m in self.mlps if m.part != "shared_experts")) / 2

    def linears(self, gpus: int = 1) -> list[Linear]:
        hidden, linears = self.shape.hidden_size, list[Linear]()
        layers_by_kind: Counter[Attention] = Counter()
        for each in self.attention:  # a window does not change a layer's matrices
            layers_by_kind[each.on_one_of(gpus)._replace(layers=0, window_tokens=0)] += each.layers
        for kind, layers in layers_by_kind.items():
            linears += kind._replace(layers=layers).linears(hidden, self.family in _FUSED_QKV)
        for state in self.states:
            linears += state.on_one_of(gpus).linears(hidden)
        for mlp in self.mlps:
            linears += mlp.linears(hidden, gpus, self.family in _FUSED_GATE)
        return linears + [Linear("fc", "draft", 1, self.taken_width, (hidden,))] * bool(
            self.taken_width
        )
