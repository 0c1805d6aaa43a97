"""The time of one call of each kind of kernel, in ms, from its work and a GPU's peaks.

The fields of each class are fitted to tables of kernel times, and mean what their names say.
"""

import math
from typing import Any

import numpy as np
from pydantic import Field

from loratwin.core.estimate.architecture import Linear
from loratwin.core.estimate.gpus import Gpu, known_gpus
from loratwin.core.profile import LoadCosts
from loratwin.core.profile.costs import LoraKernelCosts
from loratwin.core.storage.files import Frozen

ACTIVATION_BYTES = 2
TIMED_GPU = "h100-sxm"
_PCIE_SHARE = 0.8
# From the paper's H100 runs: reading an adapter's file, and pinning its tensors.
_DISK_TENSOR_MS, _DISK_GB_S = 0.107, 2.26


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


class LatentAttention(Frozen):
    """A decode's time for each token of its context: the longer of reading and arithmetic."""

    bandwidth_share: float = Field(gt=0, le=1)
    flops_share: float = Field(gt=0, le=1)

    def ms(self, read_ms: Any, work_ms: Any) -> Any:
        return ((read_ms / self.bandwidth_share) ** 8 + (work_ms / self.flops_share) ** 8) ** (
            1 / 8
        )


class RecurrentState(Frozen):
    """A decode reads and writes the state. A prefill takes its activations on many trips."""

    launch_us: float = Field(ge=0, le=100)
    bandwidth_share: float = Field(gt=0, le=1)
    prefill_passes: float = Field(ge=0, le=200)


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
    # The A100's tables have neither of these.
    latent: dict[int, LatentAttention] = Field(default_factory=dict)
    state: RecurrentState | None = None


class LoraTimes(Frozen):
    """The cost of each unit of work, fitted to the times in `resources/lora-kernels`."""

    module_us: float = Field(ge=0)  # its shrink and expand kernels, however little they do
    busy_module_us: float = Field(ge=0)  # in addition, once they have any work
    shrink_input_ns: float = Field(ge=0)  # a block of a large step loops over a module's inputs
    launched_block_ns: float = Field(ge=0)
    busy_shrink_block_ns: float = Field(ge=0)
    busy_expand_block_ns: float = Field(ge=0)
    activation_passes: float = Field(ge=0)
    weight_passes: float = Field(ge=0)
    # One tensor of a load: the host's time to queue its copy, and the GPU's to start it.
    host_tensor_us: float = Field(ge=0)
    gpu_tensor_us: float = Field(ge=0)
    # The host looks up each adapter of a step, in a fresh list of all those in CPU memory.
    lookup_us: float = Field(ge=0)
    listed_adapter_us: float = Field(ge=0)

    def kernel_costs(self, linears: list[Linear], gpu: Gpu, is_packed: bool) -> LoraKernelCosts:
        """With `is_packed`, modules of several outputs expand in narrower blocks."""
        modules = inputs = slices = expand_blocks = activations = weights = 0
        for linear in linears:
            count, outputs = linear.layers * linear.per_token, linear.outputs
            columns = 64 if is_packed and len(outputs) > 1 else 128
            modules += linear.layers
            inputs += linear.layers * linear.inputs
            slices += count * len(outputs)
            expand_blocks += count * len(outputs) * math.ceil(max(outputs) / columns)
            activations += count * (linear.inputs + 2 * sum(outputs))
            weights += count * linear.lora_values
        # These kernels wait on latency, so they follow the clock and not the GPU's peaks.
        timed = known_gpus()[TIMED_GPU]
        ns_ms = timed.clock_ghz / gpu.clock_ghz / 1e6
        block_ns_ms = ns_ms * timed.multiprocessors / gpu.multiprocessors
        value_ms = memory_ms(gpu, ACTIVATION_BYTES)
        return LoraKernelCosts(
            kernels_ms=modules * 1e3 * self.module_us * ns_ms,
            busy_kernels_ms=modules * 1e3 * self.busy_module_us * ns_ms,
            shrink_loop_ms=inputs * self.shrink_input_ns * ns_ms,
            launched_shrink_ms=slices * self.launched_block_ns * ns_ms,
            launched_expand_ms=expand_blocks * self.launched_block_ns * ns_ms,
            busy_shrink_ms=slices * self.busy_shrink_block_ns * block_ns_ms,
            busy_expand_ms=expand_blocks * self.busy_expand_block_ns * block_ns_ms,
            activation_token_ms=activations * self.activation_passes * value_ms,
            weights_rank_ms=weights * self.weight_passes * value_ms,
        )

    def load_costs(self, linears: list[Linear], whole: list[Linear], gpu: Gpu) -> LoadCosts:
        """A GPU copies its own part, `linears`, but each worker reads the `whole` adapter."""
        tensors = sum(2 * linear.layers * len(linear.outputs) for linear in linears)
        stored = sum(2 * each.layers * each.experts * len(each.outputs) for each in whole)
        return LoadCosts(
            cpu_ms=tensors * self.host_tensor_us / 1e3,
            copy_ms=tensors * self.gpu_tensor_us / 1e3,
            copy_rank_ms=_bytes_per_rank(linears) / (_PCIE_SHARE * gpu.pcie_gb_s * 1e6),
            disk_ms=stored * _DISK_TENSOR_MS,
            disk_rank_ms=_bytes_per_rank(whole) / (_DISK_GB_S * 1e6),
        )


def _bytes_per_rank(linears: list[Linear]) -> int:
    return ACTIVATION_BYTES * sum(each.layers * each.experts * each.lora_values for each in linears)
