"""What the figures are about: one testbed, and the ranges to draw it over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from loratwin.core.profile import Profile
from loratwin.core.theme import save_figure
from loratwin.core.workload import Scenario
from loratwin.measure import Measurements
from loratwin.measure.measurements import COLUMNS
from loratwin.paper.report.provenance import measured, simulated


@dataclass(frozen=True)
class FigureInputs:
    profile: Profile
    measurements: Measurements | None
    # The scenario, slots and adapters that a figure holds fixed.
    rates_per_s: Sequence[float]
    ranks: Sequence[int]
    slots: int
    adapters: int
    # The sweep's values, ascending.
    all_ranks: Sequence[int]
    all_adapters: Sequence[int]
    all_slots: Sequence[int]
    served_share: float = 0.9
    duration_s: float = 3600.0
    seed: int = 0

    def scenario(self, rate_factor: float = 1.0) -> Scenario:
        return Scenario(tuple(rate * rate_factor for rate in self.rates_per_s), tuple(self.ranks))

    def measured(self, table: str) -> pd.DataFrame:
        """A table of the measurements; without rows if there are none."""
        if self.measurements is None:
            return pd.DataFrame(columns=list(COLUMNS[table])).astype(COLUMNS[table])
        return getattr(self.measurements, table)

    def measured_runs(self) -> pd.DataFrame:
        """The runs that started, each with its `scenario` and whether it is `client_limited`."""
        runs = self.measured("runs").dropna(subset="total_tok_s")
        return runs.assign(
            scenario=list(map(Scenario.parse, runs["rates"], runs["ranks"])),
            client_limited=runs["client_behind"] | runs["queue_full"],
        )

    def as_long_as(self, runs: pd.DataFrame) -> Self:
        """Starvation and latency depend on a run's length, so lines beside `runs` take theirs."""
        if runs.empty:
            return self
        # Three digits, since real runs overshoot a little.
        return replace(self, duration_s=float(f"{runs['duration_s'].median():.3g}"))

    def save(self, figure: Figure, data: pd.DataFrame, path: str | Path, setting: str) -> None:
        """With `setting` at the foot, and where the lines and the points come from."""
        profile, sources = self.profile, f"{simulated(self.profile)} No measurements are drawn."
        if (data["source"] == "measured").any():
            lines = simulated(profile, "Lines: simulated")
            sources = f"{lines} {measured(profile, 'Points: measured')}"
        save_figure(figure, data, path, f"{setting} {sources}")


def whole_steps(top: int, count: int) -> list[int]:
    """Up to `count` evenly spaced whole numbers that end at `top`."""
    return sorted({max(1, round(value)) for value in np.linspace(0, top, count + 1)[1:]})
