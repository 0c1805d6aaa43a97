"""How often the real server meets a TTFT target in the cells that the twin accepts."""

from bisect import bisect_left
from functools import cache
from typing import Any

import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.search.criteria import rerun_of
from loratwin.core.search.slo import DEFAULT_HEADROOM, Slo
from loratwin.core.theme import GREY, PALETTE, new_figure
from loratwin.core.workload import Scenario
from loratwin.paper.report.provenance import measured
from loratwin.paper.studies.study import Context, Finding, short_name

HEADROOMS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5)
WANTED_PCT = 95
_TARGETS = [Slo(ttft_ms, tpot_ms=3_600_000) for ttft_ms in (500, 1000, 2000, 5000, 10_000)]
_STARTS: dict[str, dict] = {"cold": {}, "warm": {"first_use_ms": 0}}
_SPLITS = {"fit": "Runs fitted on", "test": "Test runs"}


def run(context: Context) -> Finding:
    cells = pd.DataFrame(
        {"model": short_name(profile), "start": start} | row
        for profile, measurements in context.measured()
        for real in measurements.runs[~measurements.runs.client_behind].itertuples()
        for start, changes in _STARTS.items()
        for row in _verdicts(profile.with_changes(load=changes), real)
    )
    table = pd.DataFrame(
        {"start": start, "split": split, "headroom_pct": 100 * headroom} | _scores(part)
        for (start, split, headroom), part in cells.groupby(["start", "split", "headroom"])
    )
    figure, axes = new_figure(1, 2, 2.8)
    panels = {
        "really_met_pct": "Accepted cells that really met it (%)",
        "given_up_pct": "Best real throughput given up (%)",
    }
    for axis, (column, label) in zip(axes, panels.items(), strict=True):
        for ((start, split), part), colour in zip(
            table.groupby(["start", "split"]), PALETTE, strict=False
        ):
            name = f"{_SPLITS[split]}, {start} twin"
            axis.plot(part.headroom_pct, part[column], "o-", color=colour, label=name)
        axis.axvline(100 * DEFAULT_HEADROOM, color=GREY, linestyle=":", label="Default")
        axis.set(xlabel="Headroom (%)", ylabel=label)
    axes[0].axhline(WANTED_PCT, color=GREY, linestyle="--", label="Wanted")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    provenance = (
        "Cells that the twin accepts at p99 TTFT targets of 0.5 to 10 s, cold like the real runs "
        f"or warm as a plan assumes. {measured(context.llama, 'Outcomes measured')}"
    )
    headings = {
        "start": "Twin's start",
        "split": "Runs",
        "headroom_pct": "Headroom (%)",
        "accepted": "Accepted",
        "really_met_pct": "Really met (%)",
        "given_up_pct": "Throughput given up (%)",
    }
    return Finding(figure, table, table, provenance, headings)


def _verdicts(profile: Profile, real: Any) -> list[dict]:
    """As `Slo.accepts` judges, but each run is made and measured once for all the targets."""
    scenario = Scenario.parse(real.rates, real.ranks)
    rerun = rerun_of(profile, scenario, real.adapters, real.slots, 3600, seed=0)

    @cache
    def targets_missed(load: float, seed_offset: int) -> int:
        outcome = rerun(load, seed_offset)
        return bisect_left(_TARGETS, True, key=lambda slo: slo.is_met_by(outcome))

    return [
        {
            "split": real.split,
            "scenario": f"{real.rates} {real.ranks}",
            "headroom": headroom,
            "target_ms": slo.ttft_ms,
            "accepted": all(
                targets_missed(*each) <= stricter
                for each in ((1, 0), (1 + headroom, 1), (1 + headroom, 2))
            ),
            "really_met": real.status == "ok" and real.p99_ttft_ms <= slo.ttft_ms,
            "total_tok_s": real.total_tok_s,
        }
        for headroom in HEADROOMS
        for stricter, slo in enumerate(_TARGETS)
    ]


def _scores(cells: pd.DataFrame) -> dict[str, float]:
    """Throughput given up: the best accepted cell against the best that really met the target."""
    met = cells[cells.really_met]
    keys = ["model", "scenario", "target_ms"]
    best_tok_s = met.groupby(keys).total_tok_s.max()
    kept_tok_s = met[met.accepted].groupby(keys).total_tok_s.max()
    return {
        "accepted": int(cells.accepted.sum()),
        "really_met_pct": 100 * cells.really_met[cells.accepted].mean(),
        "given_up_pct": 100 * (1 - (kept_tok_s / best_tok_s).fillna(0).mean()),
    }
