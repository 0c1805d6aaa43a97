"""What LoRA's kernels and loads cost for a model, from counts of their work."""

import math

from pydantic import Field

from loratwin.core.estimate.architecture import Linear
from loratwin.core.estimate.gpus import Gpu, known_gpus
from loratwin.core.estimate.kernels import ACTIVATION_BYTES, memory_ms
from loratwin.core.profile import LoadCosts
from loratwin.core.profile.physics import LoraKernelCosts
from loratwin.core.storage.files import Frozen

TIMED_GPU = "h100-sxm"
_PCIE_SHARE = 0.8
# From the paper's H100 runs: reading an adapter's file, and pinning its tensors.
_DISK_TENSOR_MS, _DISK_GB_S = 0.107, 2.26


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
