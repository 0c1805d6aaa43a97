"""The kernels of any GPU: its own tables, or those of the GPU that it is like, corrected."""

import math
from typing import TypeVar

from loratwin.core.estimate.constants import Constants, GpuFactors
from loratwin.core.estimate.gpus import Gpu, known_gpus
from loratwin.core.estimate.kernels import (
    AllReduce,
    DecodeAttention,
    LatentAttention,
    PrefillAttention,
    RecurrentState,
    Roofline,
)
from loratwin.core.estimate.quantization import BF16, SPEED_UP, WEIGHT_ONLY

Entry = TypeVar("Entry")
# No memory sustains more of its peak than this. GeForce cards run a little over their rated clock.
_MOST_BANDWIDTH_SHARE, _MOST_FLOPS_SHARE = 0.97, 1.05
# The more bandwidth each multiprocessor must fill, the less of it a product reaches. This is the
# slope between the H100's and the H200's tables, and the RTX PRO 6000 lies on that line too.
_SLOWDOWN_PER_GB_S_EACH = 0.0036
# The oldest GPU whose tables have quantised kernels, which are those of Ampere too.
_QUANTIZED_STAND_IN = "l40s"
_NEAREST_KERNEL = {"fp8": "fp8_block", "fp8_block": "fp8", "fp4": "fp8", "mxfp4": WEIGHT_ONLY}
_PCIE_4_STAND_IN, _PCIE_5_STAND_IN, _NVLINK_STAND_IN = "l40s", "rtx-pro-6000-server", "h100-sxm"


class Efficiency:
    def __init__(self, gpu: Gpu, constants: Constants, version: tuple[int, ...]) -> None:
        self._gpu, self._tables, self._overheads = gpu, constants.kernels, constants.overheads
        lineage = gpu.lineage
        self._tabled, self._table = lineage[-1], constants.kernels[lineage[-1].name]
        # A described GPU may reuse a known name, and then does not take that name's factors.
        known = [each for each in lineage if known_gpus().get(each.name) == each]
        factors = [constants.gpus.get(each.name, GpuFactors()) for each in known]
        self._bandwidth = math.prod(each.bandwidth for each in factors)
        self._bandwidth *= _time_per_byte(self._tabled) / _time_per_byte(gpu)
        self._flops = math.prod(each.flops for each in factors)
        self._flops *= math.prod(each.clock_share for each in lineage)
        if gpu.capability >= 10 and version < (0, 12):
            self._flops /= self._overheads.early_blackwell_slowdown

    @property
    def bandwidth_share(self) -> float:
        return self.product(BF16, has_experts=False)[0].bandwidth_share

    def product(self, kernel: str, has_experts: bool) -> tuple[Roofline, float]:
        """The roofline of a kernel, and how many times the 16-bit peak its arithmetic has."""
        roofline = self._roofline(kernel, has_experts)
        flops_share = roofline.flops_share * self._flops / self._overheads.arithmetic_factor
        shares = {
            "bandwidth_share": min(
                _MOST_BANDWIDTH_SHARE, roofline.bandwidth_share * self._bandwidth
            ),
            "flops_share": min(_MOST_FLOPS_SHARE, flops_share),
        }
        return roofline.model_copy(update=shares), SPEED_UP.get(kernel, 1)

    def decode(self, kv_bytes: int, head_size: int) -> DecodeAttention:
        kernel = _nearest(_nearest(self._table.decode, kv_bytes), head_size)
        share = min(_MOST_BANDWIDTH_SHARE, kernel.bandwidth_share * self._bandwidth)
        share /= self._overheads.decode_attention_factor
        return kernel.model_copy(update={"bandwidth_share": share})

    def prefill(self, kv_bytes: int, head_size: int) -> PrefillAttention:
        kernel = _nearest(_nearest(self._table.prefill, kv_bytes), head_size)
        share = min(_MOST_FLOPS_SHARE, kernel.flops_share * self._flops)
        share /= self._overheads.prefill_attention_factor
        return kernel.model_copy(update={"flops_share": share})

    def latent(self, kv_bytes: int) -> LatentAttention:
        kernel = _nearest(self._table.latent or self._tables[_QUANTIZED_STAND_IN].latent, kv_bytes)
        slowdown = self._overheads.latent_factor
        return LatentAttention.model_construct(
            bandwidth_share=min(
                _MOST_BANDWIDTH_SHARE, kernel.bandwidth_share * self._bandwidth / slowdown
            ),
            flops_share=kernel.flops_share * self._flops / slowdown,
        )

    def state(self, is_mamba: bool) -> RecurrentState:
        """The tables time gated delta nets. Mamba's kernels are taken to be a multiple of those."""
        kernel, overheads = (
            self._table.state or self._tables[_QUANTIZED_STAND_IN].state,
            self._overheads,
        )
        assert kernel is not None
        slowdown = overheads.mamba_slowdown if is_mamba else overheads.delta_net_slowdown
        return RecurrentState.model_construct(
            launch_us=kernel.launch_us,
            bandwidth_share=min(
                _MOST_BANDWIDTH_SHARE, kernel.bandwidth_share * self._bandwidth / slowdown
            ),
            prefill_passes=kernel.prefill_passes * overheads.state_prefill_slowdown,
        )

    def all_reduce(self, gpus: int) -> AllReduce:
        gpu, known = self._gpu, known_gpus()
        if gpu.nvlink_gb_s:
            other = self._tabled if self._tabled.nvlink_gb_s else known[_NVLINK_STAND_IN]
            slower = other.nvlink_gb_s / gpu.nvlink_gb_s
        else:
            other = known[_PCIE_5_STAND_IN if gpu.pcie_gb_s > 32 else _PCIE_4_STAND_IN]
            slower = other.pcie_gb_s / gpu.pcie_gb_s
        kernel = _nearest(self._tables[other.name].all_reduce, gpus)
        root_mb_us = kernel.root_mb_us * self._overheads.middling_all_reduce_slowdown
        return kernel.model_copy(update={"mb_us": kernel.mb_us * slower, "root_mb_us": root_mb_us})

    def _roofline(self, kernel: str, has_experts: bool) -> Roofline:
        own, other = (
            table.experts if has_experts else table.gemm
            for table in (self._table, self._tables[_QUANTIZED_STAND_IN])
        )
        for name in (kernel, _NEAREST_KERNEL.get(kernel)):
            if name in own:
                return own[name]
        if kernel == WEIGHT_ONLY and not has_experts:  # no table has these
            share = own[BF16].flops_share / self._overheads.unpacking_slowdown
            return own[BF16].model_copy(update={"flops_share": share})
        if kernel not in other:
            return self._roofline(_NEAREST_KERNEL[kernel], has_experts)
        faster = own[BF16].flops_share / other[BF16].flops_share
        return other[kernel].model_copy(
            update={
                "launch_us": max(other[kernel].launch_us, own[BF16].launch_us),
                "flops_share": other[kernel].flops_share * faster,
            }
        )


def _time_per_byte(gpu: Gpu) -> float:
    return 1 + _SLOWDOWN_PER_GB_S_EACH * gpu.bandwidth_gb_s / gpu.multiprocessors


def _nearest(entries: dict[int, Entry], size: int) -> Entry:
    return entries[min(entries, key=lambda known: abs(math.log(known / size)))]
