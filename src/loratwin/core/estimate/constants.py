"""The fitted constants of the estimate. `snakemake fit_estimates` writes `constants.json`."""

import math
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import Literal

from pydantic import Field

from loratwin.core.estimate.architecture import Kind
from loratwin.core.estimate.kernels import KernelTable, LoraTimes
from loratwin.core.storage.files import Frozen, read_document

# A server that speculates is scored by its gain, against the same server without.
Family = Kind | Literal["speculation"]
SHIPPED_CONSTANTS = Path(__file__).with_name("constants.json")


class Overheads(Frozen):
    """What no kernel table holds, fitted to whole runs. The defaults are the fit's priors."""

    # On the GPU: each step's own few kernels, a layer's small ones, and sampling.
    step_us: float = 200
    small_kernel_us: float = 2
    small_kernel_passes: float = 1
    sampler_bytes_per_logit: float = 16
    # How much longer than in a short benchmark each takes in a busy server. Its GPU is hot and at
    # its power limit, its caches are cold, and its attention is paged and uneven.
    arithmetic_factor: float = 1.1
    prefill_attention_factor: float = 1.1
    decode_attention_factor: float = 1.1
    all_reduce_factor: float = 1.1
    middling_all_reduce_slowdown: float = 1.3
    lora_factor: float = 1.1
    # Before 0.12, vLLM's kernels for Blackwell were slower than those in the tables.
    early_blackwell_slowdown: float = 1.2
    # The tables time MXFP4 experts without their routing, and quantise activations in a kernel of
    # its own, most of which a compiled model fuses into the one before.
    mxfp4_slowdown: float = 1.2
    unfused_quantization_share: float = 0.5
    # The arithmetic of weight-only kernels, against that of 16-bit ones.
    unpacking_slowdown: float = 1.3
    expert_skew: float = 0.5
    # The host's work for a step and for each request in it, by vLLM's generation.
    v0_step_ms: float = 2
    v0_request_us: float = 100
    v1_step_ms: float = 1
    v1_request_us: float = 20
    async_step_ms: float = 1.5
    async_request_us: float = 15
    # Launching a layer: from graphs cut at its attention, as compiled code, and from Python.
    v1_piecewise_layer_us: float = 100
    async_piecewise_layer_us: float = 100
    v1_compiled_layer_us: float = 350
    async_compiled_layer_us: float = 250
    eager_layer_us: float = 450
    # LoRA on the host: telling its kernels of a new batch, as in docs/lora-kernels.md, and the
    # work after that which async scheduling would have hidden. The other two scale what was timed.
    batch_change_ms: float = 0.8
    batch_change_token_us: float = 0.36
    unhidden_ms: float = 1.5
    lookup_slowdown: float = 1
    disk_slowdown: float = 1
    # The API server: its serial work for each request and prompt token, and the rest of its delay.
    intake_ms: float = 1
    intake_token_us: float = 2
    frontend_ms: float = 5
    # The rest are fitted afterwards, on hybrids, latent attention and speculation alone.
    # A layer's further small kernels, and how much longer than in the tables its own take.
    latent_kernels: float = 6
    latent_factor: float = 1.1
    latent_expert_skew: float = 0.5  # these models are trained to spread their tokens evenly
    state_kernels: float = 4
    delta_net_slowdown: float = 1.1
    mamba_slowdown: float = 1.1
    state_prefill_slowdown: float = 1.1
    state_launch_us: float = 800
    # Checking the drafts: for a step, and for a token's logits against plain sampling. A pass of
    # the draft model: on the GPU beside its layers, and on the host.
    verify_step_us: float = 300
    verify_slowdown: float = 1
    draft_pass_us: float = 150
    draft_launch_us: float = 600
    # Before Hopper, an FP8 KV cache needs FlashInfer, which checks drafts outside the CUDA graph.
    ungraphed_layer_us: float = 100


FAMILY_OVERHEADS = tuple(dropwhile(lambda name: name != "latent_kernels", Overheads.model_fields))


class GpuFactors(Frozen):
    """A GPU's efficiencies against those of the GPU that it is like, or of its own old tables."""

    bandwidth: float = Field(default=1, gt=0)
    flops: float = Field(default=1, gt=0)


class Fitted(Frozen):
    """What whole runs set."""

    overheads: Overheads = Overheads()
    gpus: dict[str, GpuFactors] = Field(default_factory=dict)


class SiteError(Frozen):
    """Median errors on one site's runs of one kind, with that site left out of the fit.

    Each is simulated over measured, less one, and null if the site does not report the figure.
    """

    site: str
    family: Family
    has_lora: bool
    gpu_types: tuple[str, ...]
    runs: int
    tpot_pct: float | None
    throughput_pct: float | None
    ttft_pct: float | None
    tail_ttft_pct: float | None
    null_tpot_pct: float | None = None  # if a step took just the time to read the weights

    @property
    def slowness(self) -> float | None:
        """The log of the real time over the estimated, by the figure that is worse for users."""
        signed = ((self.tpot_pct, -1), (self.throughput_pct, 1))
        logs = (sign * math.log1p(pct / 100) for pct, sign in signed if pct is not None)
        return max(logs, default=None)


class Constants(Fitted):
    format_version: int = Field(default=1, ge=1)
    credit: tuple[str, ...]
    kernels: dict[str, KernelTable]
    lora: dict[str, LoraTimes]  # by the vLLM version that was timed
    left_out: dict[str, Fitted] = Field(default_factory=dict)  # by the site that its fit never saw
    errors: tuple[SiteError, ...] = ()
    memory_error: str = ""  # a sentence

    def without(self, site: str) -> "Constants":
        """As if that site's runs had never been published."""
        others = tuple(each for each in self.errors if each.site != site)
        return self.model_copy(update={**dict(self.left_out.get(site, ())), "errors": others})


@cache
def shipped_constants() -> Constants:
    return read_document(SHIPPED_CONSTANTS, Constants, "file of constants")
