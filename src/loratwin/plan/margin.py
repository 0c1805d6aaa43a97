"""The verdict on a fleet, by how much slower than its profile it may be."""

from typing import Any

from loratwin.core.search.bisection import most_slower
from loratwin.plan.fleet import Fleet, survives_losses
from loratwin.plan.verdict import Verdict


def judged(verdict: Verdict, fleet: Fleet, holds: bool, scale: float = 1.0) -> dict[str, Any]:
    """A plan's keys for its verdict. `holds` says whether the target is met with the margin."""
    margin, demand, slo = fleet.routes[0].servers.slower, verdict.demand, verdict.slo

    def holds_when(slower: float) -> bool:
        slowed = fleet.slowed(slower)
        return verdict.holds_when(slower) and survives_losses(demand, slo, slowed, scale)

    if not (holds or (margin and holds_when(0))):
        return {"verdict": "misses", "meets_target": False}
    return {
        "verdict": "meets" if holds else "unsure",
        "meets_target": holds,
        "slower_tolerated": most_slower(holds_when, margin, holds),
    }
