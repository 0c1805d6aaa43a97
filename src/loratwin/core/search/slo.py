"""A latency target, and how a run measures up to it."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import GetPydanticSchema
from pydantic_core import core_schema

from loratwin.core.errors import require_between
from loratwin.core.search.criteria import Rerun
from loratwin.core.twin import Outcome
from loratwin.core.twin.latency import tail_ms as tail_ms

DEFAULT_TTFT_MS, DEFAULT_TPOT_MS, DEFAULT_HEADROOM = 2000.0, 100.0, 0.2
# The keys of a target in a plan or a config, with the least and the most that each may be.
_RANGES = {"ttft_p99_ms": (1, 86_400_000), "tpot_ms": (0.1, 3_600_000), "headroom": (0, 10)}


class Assessment(NamedTuple):
    tail_ttft_ms: float  # infinite if too many requests are turned away
    tpot_ms: float
    is_stable: bool
    # The largest ratio of a figure to its target: the run passes at 1 or less.
    slo_ratio: float


@dataclass(frozen=True)
class Slo:
    """`attainment` of all requests start within `ttft_ms`, mean TPOT is within `tpot_ms`, and the
    queue is stable, all with `headroom` more traffic. With `tpot_is_tail`, TPOT too is judged at
    `attainment`.
    """

    ttft_ms: float = DEFAULT_TTFT_MS
    tpot_ms: float = DEFAULT_TPOT_MS
    headroom: float = DEFAULT_HEADROOM
    attainment: float = 0.99
    tpot_is_tail: bool = False

    def __post_init__(self) -> None:
        require_between("The TTFT target in ms", self.ttft_ms, *_RANGES["ttft_p99_ms"])
        require_between("The TPOT target in ms", self.tpot_ms, *_RANGES["tpot_ms"])
        least_pct, most_pct = (100 * share for share in _RANGES["headroom"])
        require_between("The headroom in %", 100 * self.headroom, least_pct, most_pct)
        require_between("attainment", self.attainment, 0.5, 1)

    @property
    def ttft_p99_ms(self) -> float:
        """`ttft_ms` by the name that plans and configs give it."""
        return self.ttft_ms

    def accepts(self, outcome: Outcome, rerun: Rerun) -> bool:
        """A queue near its limit is erratic, so the target must hold on three seeds."""
        return self.is_met_by(outcome) and all(
            self.is_met_by(rerun(1 + self.headroom, seed_offset)) for seed_offset in (1, 2)
        )

    def is_met_by(self, outcome: Outcome) -> bool:
        return self.assess(outcome).slo_ratio <= 1

    def assess(self, outcome: Outcome) -> Assessment:
        if outcome.status == "no_memory":
            return Assessment(math.inf, math.inf, False, math.inf)
        requests, missed = outcome.requests, outcome.turned_away
        # An open request counts at its wait so far, so that a run's length hardly matters.
        waits_ms = np.append(requests["ttft_ms"], outcome.open_ttft_ms)
        ttft_ms = tail_ms(waits_ms, missed, self.attainment)
        tpot_ms = self.judged_tpot_ms(requests["tpot_ms"], missed)
        arrival_s = np.append(requests["arrival_s"], outcome.open_arrival_s)
        growth = self.queue_growth(arrival_s, waits_ms)
        slo_ratio = max(ttft_ms / self.ttft_ms, tpot_ms / self.tpot_ms, growth if growth > 1 else 0)
        return Assessment(ttft_ms, tpot_ms, growth <= 1, slo_ratio)

    def judged_tpot_ms(self, tpot_ms: NDArray, missed: int = 0) -> float:
        if self.tpot_is_tail:
            return tail_ms(np.nan_to_num(tpot_ms), missed, self.attainment)
        known_ms = tpot_ms[~np.isnan(tpot_ms)]
        return float(known_ms.mean()) if len(known_ms) else 0.0

    def queue_growth(self, arrival_s: NDArray, ttft_ms: NDArray) -> float:
        """Over 1 if the queue grows. Steady growth makes the second half wait 3 times as long."""
        is_late = arrival_s > (arrival_s.mean() if len(arrival_s) else 0)
        if is_late.all() or not is_late.any():
            return 0.0
        return float(ttft_ms[is_late].mean() / (2 * ttft_ms[~is_late].mean() + self.ttft_ms / 10))


def _as_keys(slo: Any) -> Any:
    return {key: float(getattr(slo, key)) for key in _RANGES} if isinstance(slo, Slo) else slo


def _from_keys(keys: dict[str, Any]) -> Slo:
    return Slo(keys.pop("ttft_p99_ms", DEFAULT_TTFT_MS), **keys)


def _stored_by_keys(needs_all: bool) -> GetPydanticSchema:
    """How a field of type `Slo` is read from JSON or YAML, and written back."""
    fields = {
        key: core_schema.typed_dict_field(core_schema.float_schema(ge=least, le=most))
        for key, (least, most) in _RANGES.items()
    }
    keys = core_schema.typed_dict_schema(fields, total=needs_all, extra_behavior="forbid")
    schema = core_schema.no_info_after_validator_function(
        _from_keys,
        core_schema.no_info_before_validator_function(_as_keys, keys),
        serialization=core_schema.plain_serializer_function_ser_schema(_as_keys),
    )
    return GetPydanticSchema(lambda *_: schema)


# A plan states its whole target, while a config may leave keys to their defaults.
SloInPlan = Annotated[Slo, _stored_by_keys(needs_all=True)]
SloInConfig = Annotated[Slo, _stored_by_keys(needs_all=False)]
