"""What a run must achieve to count as serving its traffic."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from loratwin.core.errors import require_between
from loratwin.core.profile import Profile
from loratwin.core.twin import SERVED_SHARE, Outcome, simulate_scenario
from loratwin.core.workload import Scenario

# Runs the same cell again, given a factor on its traffic and an offset to its seed.
Rerun = Callable[[float, int], Outcome]


def rerun_of(
    profile: Profile, scenario: Scenario, adapters: int, slots: int, duration_s: float, seed: int
) -> Rerun:
    def rerun(load: float, seed_offset: int) -> Outcome:
        scaled = replace(scenario, rates_per_s=tuple(load * rate for rate in scenario.rates_per_s))
        return simulate_scenario(profile, scaled, adapters, slots, duration_s, seed + seed_offset)

    return rerun


class Criterion(Protocol):
    def accepts(self, outcome: Outcome, rerun: Rerun) -> bool: ...


@dataclass(frozen=True)
class ServedShare:
    """The paper's rule: finished requests carry at least `share` of the tokens offered."""

    share: float = SERVED_SHARE

    def __post_init__(self) -> None:
        require_between("share", self.share, 0.01, 1)

    def accepts(self, outcome: Outcome, rerun: Rerun) -> bool:
        return self.is_met_by(outcome)

    def is_met_by(self, outcome: Outcome) -> bool:
        return outcome.status != "no_memory" and outcome.served_share >= self.share
