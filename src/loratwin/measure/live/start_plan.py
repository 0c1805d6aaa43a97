"""The server starts of a profile. They follow from the settings alone, so no GPU is needed."""

from dataclasses import dataclass
from typing import NamedTuple

from loratwin.core.errors import InputError
from loratwin.core.profile import slot_rank
from loratwin.measure.live.efforts import Effort, Layout, effort_of
from loratwin.measure.live.models import model_shape
from loratwin.measure.live.settings import ProfilingSettings

# Below this load a run uses one adapter for each slot, so that some runs never wait for one.
_UNQUEUED_LOAD = 0.25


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
