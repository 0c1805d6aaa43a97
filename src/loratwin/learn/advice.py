"""One recommendation, from the search or from a trained model, checked by the twin."""

from dataclasses import dataclass
from pathlib import Path

from loratwin.errors import InputError
from loratwin.learn import load_model
from loratwin.profile import Profile, slot_rank
from loratwin.search import Criterion, Grid, Optimum, ServedShare, best_cell, grid_for
from loratwin.search.cautions import (
    outside_calibration,
    slow_first_token,
    uncached_prefixes,
    unmeasured_attention,
)
from loratwin.search.criteria import rerun_of
from loratwin.twin import Outcome
from loratwin.workload import Scenario

_SMALL_STEPS = (1, 2, 3, 4, 6, 8, 12)


@dataclass(frozen=True)
class Advice:
    adapters: int
    slots: int
    vllm_flags: str
    outcome: Outcome
    warnings: list[str]


def advise(
    profile: Profile,
    scenario: Scenario,
    model_path: Path | None = None,
    criterion: Criterion | None = None,
    seed: int = 0,
) -> Advice:
    criterion = criterion or ServedShare()
    if not profile.starts(1, max(scenario.ranks)):
        raise InputError(
            f"On {profile.name}, one slot of rank {max(scenario.ranks)} leaves "
            f"{profile.kv_tokens(1, max(scenario.ranks)):,} KV tokens, too few for a max_model_len "
            f"of {profile.engine.max_model_len:,}. Lower --max-model-len."
        )
    if model_path is None:
        cell, warnings = _search(profile, scenario, criterion, seed)
    else:
        cell, warnings = _ask_model(profile, scenario, model_path, criterion, seed)
    max_rank = slot_rank(max(scenario.ranks))
    if isinstance(criterion, ServedShare):
        warnings += slow_first_token(cell.outcome)
    warnings += outside_calibration(
        profile, cell.adapters, cell.slots, max_rank, cell.outcome.offered_req_s
    )
    warnings += unmeasured_attention(profile, profile.lengths.prompt_tokens)
    warnings += uncached_prefixes(profile, scenario.shared_prefix_tokens > 0)
    flags = (
        f"--enable-lora --max-loras {cell.slots} --max-cpu-loras {cell.adapters} "
        f"--max-lora-rank {max_rank}"
    )
    if profile.estimate:  # these settings were chosen, and not found on a running server
        flags = " ".join([flags, *profile.server_args])
    return Advice(cell.adapters, cell.slots, flags, cell.outcome, warnings)


def _search(
    profile: Profile, scenario: Scenario, criterion: Criterion, seed: int
) -> tuple[Optimum, list[str]]:
    grid = grid_for(profile)
    # Hot or high-rank adapters may need fewer adapters, or fewer slots, than the grid's least.
    wider = Grid(_SMALL_STEPS + grid.adapters, _SMALL_STEPS + grid.slots)
    cell = best_cell(profile, scenario, grid, criterion, seed=seed)
    cell = cell or best_cell(profile, scenario, wider, criterion, seed=seed)
    if cell is None:
        raise InputError(
            f"{profile.name} cannot serve even one adapter at {scenario.rates_per_s[0]:g} "
            f"requests/s with rank {max(scenario.ranks)}. Relax the target, or use loratwin plan."
        )
    if cell.adapters < grid.adapters[-1]:
        return cell, []
    return cell, [f"The search ends at {cell.adapters} adapters, and more may fit."]


def _ask_model(
    profile: Profile, scenario: Scenario, model_path: Path, criterion: Criterion, seed: int
) -> tuple[Optimum, list[str]]:
    model = load_model(model_path)
    if model.profile_name != profile.name:
        raise InputError(
            f"{model_path} was trained for {model.profile_name}, not {profile.name}. "
            "Give the matching profile, or leave out --model."
        )
    answer = model.predict(scenario, profile)
    rerun = rerun_of(profile, scenario, answer.adapters, answer.slots, 3600, seed)
    outcome = rerun(1, 0)
    warnings = []
    if not model.covers(scenario):
        warnings.append("These rates or ranks are outside the range the model was trained on.")
    if not criterion.accepts(outcome, rerun):
        warnings.append("The twin says that this answer falls short. Leave out --model to search.")
    return Optimum(answer.adapters, answer.slots, outcome), warnings
