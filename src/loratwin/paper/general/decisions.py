"""The cell that each model chooses for a case, and what the twin or the real server did there."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.search import PAPER_GRID, Grid, ServedShare
from loratwin.measure import Measurements
from loratwin.paper.general.case import Case
from loratwin.paper.general.formula import Formula, slot_ladder
from loratwin.paper.general.frontier import Frontier
from loratwin.paper.general.labels import requests_seed
from loratwin.paper.general.models import MOST_SHARE, Correction, is_offered
from loratwin.paper.general.sampling import PAPERS_RUN_S, draw_case
from loratwin.paper.learn.decision import measured_decision
from loratwin.paper.learn.model import Prediction
from loratwin.paper.learn.optima import measured_grids

OTHER_SEARCH = "Twin search, other requests"


def choose(
    case: Case, corrections: Mapping[str, Correction], grid: Grid | None = None
) -> dict[str, tuple[int, int]]:
    """Each model's adapters and slots: any whole numbers, or else a cell of `grid`."""
    slots = (
        [count for count in grid.slots if count <= case.most_slots] if grid else slot_ladder(case)
    )
    formula = Formula(case, slots)
    features = np.column_stack(formula.features())
    offered = is_offered(formula.adapters, formula.adapters.max())
    cells = {}
    for name, correction in corrections.items():
        safe = offered * formula.adapters * np.minimum(np.exp(correction(features)), MOST_SHARE)
        adapters = max(int(safe.max()), 1)
        if grid:
            adapters = max((n for n in grid.adapters if n <= adapters), default=grid.adapters[0])
        cells[name] = adapters, min(int(formula.slots[safe.argmax()]), adapters)
    return cells


def judge_in_twin(
    labels: pd.DataFrame, corrections: Mapping[str, Correction], seed: int
) -> pd.DataFrame:
    """A row for each model and each case of `labels` that has a best cell."""
    rows = []
    for label in labels[labels.best_adapters > 0].drop_duplicates("case").itertuples():
        case, own_seed = draw_case(seed, label.case).case, requests_seed(seed, label.case)
        frontier, cells = Frontier(case, own_seed), choose(case, corrections)
        # What chance alone does: the answer that is exact for other requests of the same kind.
        other = max(1, Frontier(case, own_seed + 1).most_adapters(label.best_slots))
        cells[OTHER_SEARCH] = other, min(label.best_slots, other)
        outcomes = {cell: frontier.run(*cell) for cell in set(cells.values())}
        rows += [
            {
                "model": name,
                "case": label.case,
                "has_latency_target": bool(label.has_latency_target),
                "adapters": cell[0],
                "slots": cell[1],
                "share_of_best": min(1, outcomes[cell].total_tok_s / label.best_tok_s),
                "misses": not case.criterion.is_met_by(outcomes[cell]),
            }
            for name, cell in cells.items()
        ]
    return pd.DataFrame(rows)


def judge_on_measured(
    profile: Profile, measurements: Measurements, corrections: Mapping[str, Correction]
) -> pd.DataFrame:
    """The same on a testbed's measured grids. A cell that was not measured has no figures."""
    rows = []
    for number, (scenario, cells) in enumerate(measured_grids(measurements.runs).items()):
        case = Case(profile, scenario, profile.lengths, ServedShare(), PAPERS_RUN_S)
        for name, cell in choose(case, corrections, PAPER_GRID).items():
            decision = measured_decision(Prediction(*cell, 0), cells)
            rows.append(
                {
                    "model": name,
                    "case": number,
                    "has_latency_target": False,
                    "adapters": cell[0],
                    "slots": cell[1],
                    "share_of_best": decision.share_of_best,
                    "misses": decision.verdict in ("starves", "no_memory"),
                }
            )
    return pd.DataFrame(rows)
