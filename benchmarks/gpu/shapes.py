"""The models and steps whose LoRA kernels are timed. Imports neither torch nor loratwin."""

import itertools
from typing import NamedTuple

MIB = 2**20
RANKS = (8, 16, 32, 64, 128)
VALUE_BYTES = 2


class Projection(NamedTuple):
    """A linear layer. Each of its outputs, such as q, k and v, has its own pair of matrices."""

    name: str
    inputs: int
    outputs: tuple[int, ...]


class Model(NamedTuple):
    layers: int
    hidden_size: int
    intermediate_size: int
    kv_size: int

    @property
    def projections(self) -> list[Projection]:
        hidden, wide = self.hidden_size, self.intermediate_size
        return [
            Projection("qkv", hidden, (hidden, self.kv_size, self.kv_size)),
            Projection("o", hidden, (hidden,)),
            Projection("gate_up", hidden, (wide, wide)),
            Projection("down", wide, (hidden,)),
        ]

    def adapter_bytes(self, rank: int) -> int:
        values = sum(p.inputs + size for p in self.projections for size in p.outputs)
        return self.layers * values * rank * VALUE_BYTES


MODELS = {
    "llama-3.1-8b": Model(32, 4096, 14336, 1024),
    "qwen-2.5-7b": Model(28, 3584, 18944, 512),
    "llama-3.2-1b": Model(16, 2048, 8192, 512),
    "llama-3.1-70b": Model(80, 8192, 28672, 1024),
}


class Step(NamedTuple):
    slots: int
    max_rank: int
    tokens: int
    adapters: int
    layout: str = "interleaved"
    specialize: int = 0
    sample: str = "grid"

    @property
    def token_ids(self) -> list[int]:
        """Each token's adapter, with the adapters spread evenly over the slots."""
        if self.adapters == 0:
            return [0] * self.tokens
        ids = [1 + index * self.slots // self.adapters for index in range(self.adapters)]
        if self.layout == "skewed":  # One prompt, and one decode for each other adapter.
            return ids + ids[-1:] * (self.tokens - self.adapters)
        in_turn = list(itertools.islice(itertools.cycle(ids), self.tokens))
        return sorted(in_turn) if self.layout == "contiguous" else in_turn
