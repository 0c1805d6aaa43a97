"""The time of one call of each kind of kernel, in ms, from its work and a GPU's peaks.

The fields of each class are fitted to tables of kernel times, and mean what their names say.
"""

from typing import Any

import numpy as np
from pydantic import Field

from loratwin.core.estimate.gpus import Gpu
from loratwin.core.storage.files import Frozen

ACTIVATION_BYTES = 2


def memory_ms(gpu: Gpu, size_bytes: Any) -> Any:
    """At the peak bandwidth."""
    return size_bytes / (gpu.bandwidth_gb_s * 1e6)


def compute_ms(gpu: Gpu, operations: Any) -> Any:
    """At the peak of 16-bit arithmetic."""
    return operations / (gpu.tflops * 1e9)


class Roofline(Frozen):
    """A matrix product takes as long as reading its weights or doing its arithmetic."""

    launch_us: float = Field(ge=0, le=100)
    bandwidth_share: float = Field(gt=0, le=1)
    flops_share: float = Field(gt=0, le=1)
    # The exponent that blends the two limits: at 1 they add, and far above it the longer one rules.
    overlap: float = Field(ge=1, le=16)
    # Trips of the activations through memory besides, as when they are quantised or sorted.
    activation_passes: float = Field(ge=0, le=32)
    # Rows that each matrix's last tile computes for nothing.
    idle_rows: float = Field(ge=0, le=64)

    def ms(self, read_ms: Any, row_ms: Any, rows: Any, matrices: Any, activation_ms: Any) -> Any:
        """The first two are at the peaks: for one matrix's weights, and for one row through it."""
        memory = matrices * read_ms / self.bandwidth_share
        compute = (rows + matrices * self.idle_rows) * row_ms / self.flops_share
        longer = (memory**self.overlap + compute**self.overlap) ** (1 / self.overlap)
        return self.launch_us / 1e3 + longer + self.activation_passes * rows * activation_ms


def experts_touched(tokens: Any, experts: int, per_token: int, skew: float) -> Any:
    """The expected number that get a token, if the nth is chosen in proportion to n ** -skew."""
    weights = np.arange(1.0, experts + 1) ** -skew
    missed = (1 - weights / weights.sum()) ** (per_token * np.asarray(tokens, float)[..., None])
    return np.clip((1 - missed).sum(axis=-1), per_token, experts)


class DecodeAttention(Frozen):
    """It reads each request's KV cache once."""

    launch_us: float = Field(ge=0, le=100)
    kv_head_ns: float = Field(ge=0, le=1000)  # for each request
    bandwidth_share: float = Field(gt=0, le=1)

    def ms(self, kv_heads: Any, read_ms: Any) -> Any:
        overhead_ms = self.launch_us / 1e3 + self.kv_head_ns * kv_heads / 1e6
        return overhead_ms + read_ms / self.bandwidth_share


class PrefillAttention(Frozen):
    """It does four operations for each pair of tokens and each value of a query."""

    launch_us: float = Field(ge=0, le=100)
    query_passes: float = Field(ge=0, le=32)
    flops_share: float = Field(gt=0, le=2)  # FP8 attention may beat the 16-bit peak

    def ms(self, query_ms: Any, pairs_ms: Any) -> Any:
        return self.launch_us / 1e3 + self.query_passes * query_ms + pairs_ms / self.flops_share


class AllReduce(Frozen):
    """Messages of middling size do not reach the full bandwidth, which the root stands for."""

    latency_us: float = Field(ge=0, le=1000)
    root_mb_us: float = Field(ge=0, le=1000)
    mb_us: float = Field(ge=0, le=1e4)

    def ms(self, size_bytes: Any) -> Any:
        size_mb = size_bytes / 1e6
        return (self.latency_us + self.root_mb_us * np.sqrt(size_mb) + self.mb_us * size_mb) / 1e3


class KernelTable(Frozen):
    """One GPU's kernels: products by weight type, and attention by KV bytes and head size."""

    gemm: dict[str, Roofline]
    experts: dict[str, Roofline]
    decode: dict[int, dict[int, DecodeAttention]]
    prefill: dict[int, dict[int, PrefillAttention]]
    all_reduce: dict[int, AllReduce]
