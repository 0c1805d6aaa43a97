"""One recommendation, from the search or from a trained model, checked by the twin."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile, slot_rank
from loratwin.core.profile.margin import Margin, Verdict, margin_of
from loratwin.core.search import Criterion, ServedShare
from loratwin.core.search.bisection import most_slower
from loratwin.core.search.cautions import (
    outside_calibration,
    uncached_prefixes,
    unmeasured_attention,
)
from loratwin.core.search.criteria import Rerun, rerun_of
from loratwin.core.search.optimum import Grid, best_cell
from loratwin.core.twin import Outcome
from loratwin.core.units import format_ms
from loratwin.core.workload import Scenario
from loratwin.paper.learn.model import load_model
from loratwin.paper.scale import grid_for

_SMALL_STEPS = (1, 2, 3, 4, 6, 8, 12)
_DURATION_S, _SLOW_TTFT_MS = 3600, 5000


@dataclass(frozen=True)
class Advice:
    adapters: int
    slots: int
    vllm_flags: str
    outcome: Outcome  # as profiled
    verdict: Verdict
    margin: Margin
    slower_tolerated: float | None
    warnings: list[str]


def advise(
    profile: Profile,
    scenario: Scenario,
    model_path: Path | None = None,
    criterion: Criterion | None = None,
    seed: int = 0,
    slower: float | None = None,
) -> Advice:
    criterion = criterion or ServedShare()
    if not profile.starts(1, max(scenario.ranks)):
        raise InputError(
            f"On {profile.name}, one slot of rank {max(scenario.ranks)} leaves "
            f"{profile.kv_tokens(1, max(scenario.ranks)):,} KV tokens, too few for a max_model_len "
            f"of {profile.engine.max_model_len:,}. Lower --max-model-len."
        )
    margin = margin_of(profile, True, slower)
    if model_path is None:
        (adapters, slots), warnings = _search(profile, scenario, criterion, seed, margin.slower)
    else:
        (adapters, slots), warnings = _ask_model(profile, scenario, model_path)

    def rerun_when(slower: float) -> Rerun:
        return rerun_of(profile.slowed(slower), scenario, adapters, slots, _DURATION_S, seed)

    def holds(slower: float) -> bool:
        return criterion.accepts(rerun_when(slower)(1, 0), rerun_when(slower))

    verdict: Verdict = "meets" if holds(margin.slower) else "unsure" if holds(0) else "misses"
    tolerated = (
        None if verdict == "misses" else most_slower(holds, margin.slower, verdict == "meets")
    )
    if verdict == "misses":
        warnings.append(
            "The twin says that this answer falls short. Leave out --model to search, or give "
            "--paper-rule if the model was trained for that."
        )
    outcome, max_rank = rerun_when(0)(1, 0), slot_rank(max(scenario.ranks))
    if isinstance(criterion, ServedShare) and outcome.ttft.p99_ms > _SLOW_TTFT_MS:
        warnings.append(
            f"p99 TTFT is {format_ms(outcome.ttft.p99_ms)}: the throughput rule lets requests "
            "queue. Leave out --paper-rule if they must start sooner."
        )
    warnings += outside_calibration(profile, adapters, slots, max_rank, outcome.offered_req_s)
    warnings += unmeasured_attention(profile, profile.lengths.prompt_tokens)
    warnings += uncached_prefixes(profile, scenario.shared_prefix_tokens > 0)
    flags = (
        f"--enable-lora --max-loras {slots} --max-cpu-loras {adapters} --max-lora-rank {max_rank}"
    )
    if profile.estimate:  # these settings were chosen, and not found on a running server
        flags = " ".join([flags, *profile.server_args])
    return Advice(adapters, slots, flags, outcome, verdict, margin, tolerated, warnings)


def _search(
    profile: Profile, scenario: Scenario, criterion: Criterion, seed: int, margin: float
) -> tuple[tuple[int, int], list[str]]:
    """A cell that holds only without the margin is better than none."""
    grid = grid_for(profile)
    # Hot or high-rank adapters may need fewer adapters, or fewer slots, than the grid's least.
    wider = Grid(_SMALL_STEPS + grid.adapters, _SMALL_STEPS + grid.slots)
    for slower, cells in product(dict.fromkeys([margin, 0.0]), (grid, wider)):
        if cell := best_cell(profile, scenario, cells, criterion, _DURATION_S, seed, slower=slower):
            at_the_end = [f"The search ends at {cell.adapters} adapters, and more may fit."]
            return (cell.adapters, cell.slots), at_the_end * (cell.adapters >= grid.adapters[-1])
    raise InputError(
        f"{profile.name} cannot serve even one adapter at {scenario.rates_per_s[0]:g} "
        f"requests/s with rank {max(scenario.ranks)}. Relax the target, or use loratwin plan."
    )


def _ask_model(
    profile: Profile, scenario: Scenario, model_path: Path
) -> tuple[tuple[int, int], list[str]]:
    model = load_model(model_path)
    if model.profile_name != profile.name:
        raise InputError(
            f"{model_path} was trained for {model.profile_name}, not {profile.name}. "
            "Give the matching profile, or leave out --model."
        )
    answer = model.predict(scenario, profile)
    outside = ["These rates or ranks are outside the range the model was trained on."]
    return (answer.adapters, answer.slots), outside * (not model.covers(scenario))
