"""What LoRA's kernels and loads cost for a model, from counts of their work."""

import math

from pydantic import Field

from loratwin.estimate.architecture import Linear
from loratwin.estimate.gpus import Gpu
from loratwin.estimate.kernels import ACTIVATION_BYTES, memory_ms
from loratwin.files import Frozen
from loratwin.profile import LoadCosts
from loratwin.profile.physics import LoraKernelCosts

# The GPU on which the kernels were timed has this many multiprocessors.
_TIMED_MULTIPROCESSORS = 132
_PCIE_SHARE = 0.8
# From the paper's H100 runs: reading an adapter's file, and pinning its tensors.
_DISK_TENSOR_MS, _DISK_GB_S = 0.107, 2.26


class LoraTimes(Frozen):
    """The cost of each unit of work, fitted to the times in `resources/lora-kernels`."""

    module_us: float = Field(ge=0)  # its shrink and expand kernels, however little they do
    launched_block_ns: float = Field(ge=0)
    busy_shrink_block_ns: float = Field(ge=0)
    busy_expand_block_ns: float = Field(ge=0)
    activation_passes: float = Field(ge=0)
    weight_passes: float = Field(ge=0)
    # One tensor of a load: the host's time to queue its copy, and the GPU's to start it.
    host_tensor_us: float = Field(ge=0)
    gpu_tensor_us: float = Field(ge=0)

    def kernel_costs(self, linears: list[Linear], gpu: Gpu, is_packed: bool) -> LoraKernelCosts:
        """With `is_packed`, modules of several outputs expand in narrower blocks."""
        modules = slices = expand_blocks = activations = weights = 0
        for linear in linears:
            count, outputs = linear.layers * linear.per_token, linear.outputs
            columns = 64 if is_packed and len(outputs) > 1 else 128
            modules += linear.layers
            slices += count * len(outputs)
            expand_blocks += count * len(outputs) * math.ceil(max(outputs) / columns)
            activations += count * (linear.inputs + 2 * sum(outputs))
            weights += count * linear.lora_values
        slower = _TIMED_MULTIPROCESSORS / gpu.multiprocessors / 1e6
        value_ms = memory_ms(gpu, ACTIVATION_BYTES)
        return LoraKernelCosts(
            kernels_ms=modules * self.module_us / 1e3,
            launched_shrink_ms=slices * self.launched_block_ns / 1e6,
            launched_expand_ms=expand_blocks * self.launched_block_ns / 1e6,
            busy_shrink_ms=slices * self.busy_shrink_block_ns * slower,
            busy_expand_ms=expand_blocks * self.busy_expand_block_ns * slower,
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
