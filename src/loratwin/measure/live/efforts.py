"""How much is measured, for each device and effort."""

from typing import NamedTuple

from loratwin.core.workload import ShareGptShape
from loratwin.measure.live.settings import ProfilingSettings


class Layout(NamedTuple):
    slots: int
    adapters: int
    # Where `--max-lora-rank` lies among the ranks: 0 is the lowest, and 1 the highest.
    rank_position: float = 1
    # The rate of each timed run, as a multiple of the capacity probed in that start.
    fit_loads: tuple[float, ...] = ()
    test_loads: tuple[float, ...] = ()


class Effort(NamedTuple):
    layouts: tuple[Layout, ...]
    lengths: ShareGptShape
    batches: tuple[int, ...]
    decode_steps: int
    # The context that the first start allows, to measure prefill attention. 0 measures none.
    long_context_tokens: int
    queues: tuple[int, ...]
    probe_s: int
    run_s: int
    # The first held-out run is made this many times, to show the run-to-run noise.
    repeats: int
    # These three only serve the estimate.
    start_s: float
    start_slot_s: float
    benchmarks_s: float


_GPU = Effort(
    layouts=(
        Layout(0, 0),
        Layout(8, 32, 1, (0.3, 1.5), (0.7,)),
        Layout(32, 96, 0, (0.2, 0.9), (1.6,)),
        Layout(64, 128, 1, (0.5, 1.4), (0.3, 1.0)),
        Layout(128, 192, 0.5, (0.15, 0.8), (0.5,)),
        Layout(256, 256, 1),
    ),
    lengths=ShareGptShape(),
    batches=(1, 4, 16, 64, 128, 256, 512),
    decode_steps=48,
    long_context_tokens=16384,
    queues=(256, 2048),
    probe_s=30,
    run_s=100,
    repeats=3,
    start_s=120,
    start_slot_s=1,
    benchmarks_s=70,
)
# The CPU server's KV cache has a set size, so other ranks would show nothing about capacity.
_CPU = Effort(
    layouts=(
        Layout(0, 0),
        Layout(2, 8, 1, (0.25, 0.9, 1.7), (0.6, 1.4)),
        Layout(6, 24, 1, (0.3, 0.7, 1.3), (0.9, 1.8)),
        Layout(16, 32, 1, (0.2, 0.8, 1.5), (0.45, 1.25)),
    ),
    lengths=ShareGptShape(mean_prompt_tokens=48, mean_output_tokens=32),
    batches=(1, 4, 12, 30),
    decode_steps=24,
    long_context_tokens=0,
    queues=(200,),
    probe_s=15,
    run_s=60,
    repeats=3,
    start_s=35,
    start_slot_s=0,
    benchmarks_s=12,
)
_EFFORTS = {
    ("gpu", "thorough"): _GPU,
    # The estimate knows the form of each cost, so three starts can set their sizes.
    ("gpu", "standard"): _GPU._replace(
        layouts=(
            Layout(0, 0),
            Layout(16, 48, 1, (1.4,), (0.4,)),
            Layout(128, 192, 0.5, (0.15, 0.8), (1.2,)),
        ),
        probe_s=20,
        run_s=80,
        repeats=1,
    ),
    ("gpu", "quick"): _GPU._replace(
        layouts=(Layout(8, 24, 1, (0.2, 1.4), (0.6,)), Layout(32, 48, 1, (0.3,), (1.2,))),
        batches=(1, 16, 128),
        queues=(256,),
        probe_s=20,
        run_s=90,
        repeats=1,
        benchmarks_s=40,
    ),
    ("cpu", "thorough"): _CPU,
    ("cpu", "standard"): _CPU,
    ("cpu", "quick"): _CPU._replace(
        layouts=(Layout(2, 6, 1, (0.25, 1.5), (0.6,)),),
        batches=(1, 12),
        queues=(50,),
        probe_s=4,
        run_s=10,
        repeats=1,
        start_s=45,
        benchmarks_s=8,
    ),
}


def effort_of(settings: ProfilingSettings) -> Effort:
    return _EFFORTS[settings.device, settings.effort]
