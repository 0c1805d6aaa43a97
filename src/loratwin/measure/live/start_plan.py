"""How much is measured, for each device and effort."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from loratwin.core.errors import InputError
from loratwin.core.profile import slot_rank
from loratwin.core.workload import ShareGptShape
from loratwin.measure.live.models import model_shape
from loratwin.measure.live.settings import ProfilingSettings

# Below this load a run uses one adapter for each slot, so that some runs never wait for one.
_UNQUEUED_LOAD = 0.25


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


class TimedRun(NamedTuple):
    split: str
    load: float  # a multiple of the probed capacity
    adapters: int
    seed: int


@dataclass(frozen=True)
class Start:
    slots: int  # 0 turns LoRA off
    ranks: tuple[int, ...]
    adapters: int
    runs: tuple[TimedRun, ...]
    estimated_s: float

    @property
    def max_rank(self) -> int:
        return slot_rank(max(self.ranks)) if self.slots else 0

    @property
    def name(self) -> str:
        return f"slots{self.slots}-rank{self.max_rank}" if self.slots else "no-lora"


def plan_starts(settings: ProfilingSettings) -> list[Start]:
    effort = effort_of(settings)
    repeated = next(layout for layout in effort.layouts if layout.test_loads)
    starts = []
    for layout in effort.layouts:
        runs = _runs(layout, effort.repeats if layout is repeated else 1)
        ranks = settings.ranks[: 1 + round(layout.rank_position * (len(settings.ranks) - 1))]
        estimated_s = _estimated_s(effort, layout, len(runs))
        starts.append(Start(layout.slots, ranks, layout.adapters, runs, estimated_s))
    return starts


def find_start(settings: ProfilingSettings, name: str) -> Start:
    starts = {start.name: start for start in plan_starts(settings)}
    if name not in starts:
        raise InputError(f"The plan has no start {name!r}. Give one of: {', '.join(starts)}.")
    return starts[name]


def describe_plan(settings: ProfilingSettings) -> str:
    starts = plan_starts(settings)
    weights = "dummy" if settings.dummy_weights else "its own"
    lines = [
        f"Profiling {model_shape(settings.model).name} with {weights} weights on the "
        f"{settings.device.upper()}, as the testbed {settings.name!r}.",
        f"{'Server start':<18}{'Adapters':>9}{'Timed runs':>12}{'Held out':>10}{'Minutes':>9}",
    ]
    for start in starts:
        held_out = sum(run.split == "test" for run in start.runs)
        lines.append(
            f"{start.name:<18}{start.adapters:>9}{len(start.runs):>12}{held_out:>10}"
            f"{start.estimated_s / 60:>9.1f}"
        )
    total_min = sum(start.estimated_s for start in starts) / 60
    return "\n".join([*lines, f"Estimated time: {total_min:.0f} minutes."])


def _runs(layout: Layout, repeats: int) -> tuple[TimedRun, ...]:
    loads = [(load, "fit") for load in layout.fit_loads]
    loads += [(load, "test") for load in layout.test_loads]
    runs = [
        TimedRun(
            split,
            load,
            adapters=layout.slots if load < _UNQUEUED_LOAD else layout.adapters,
            seed=100 * layout.slots + number,
        )
        for number, (load, split) in enumerate(sorted(loads))
    ]
    held_out = [run for run in runs if run.split == "test"]
    return (*runs, *held_out[:1] * (repeats - 1))


def _estimated_s(effort: Effort, layout: Layout, runs: int) -> float:
    timed_s = effort.probe_s + runs * 1.03 * effort.run_s if runs else 0
    return effort.start_s + effort.start_slot_s * layout.slots + effort.benchmarks_s + timed_s


class Adapter(NamedTuple):
    name: str
    rank: int


class AdapterPool:
    def __init__(self, start: Start) -> None:
        copies = range(math.ceil(start.adapters / len(start.ranks)))
        self.resident = [_adapter(rank, copy) for copy in copies for rank in start.ranks]
        # One more than CPU memory holds, so that going round them in order always reads the disk.
        # It comes first, so that a whole round leaves exactly the resident ones in memory.
        spare = [Adapter("spare", start.ranks[0])] if self.resident else []
        self.registered = spare + self.resident

    def names_for(self, ranks: Iterable[int]) -> list[str]:
        """A different resident adapter for each entry of `ranks`."""
        used: Counter[int] = Counter()
        names = []
        for rank in ranks:
            names.append(_adapter(rank, used[rank]).name)
            used[rank] += 1
        return names


def _adapter(rank: int, copy: int) -> Adapter:
    return Adapter(f"rank{rank}-{copy}", rank)
