"""What every study is given, and what it hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pandas as pd
from matplotlib.figure import Figure

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile, load_profile
from loratwin.core.theme import save_figure
from loratwin.measure import Measurements
from loratwin.paper.report.tables import save_table


@dataclass(frozen=True)
class Context:
    llama: Profile
    qwen: Profile
    # The published runs by profile name; empty without them.
    measurements: Mapping[str, Measurements] = field(default_factory=dict)
    seeds: tuple[int, ...] = (0, 1, 2)
    duration_s: float = 1200.0
    # How many of the paper's scenarios a study that sweeps them takes.
    scenarios: int = 40

    @classmethod
    def load(
        cls, profiles: Sequence[str], measurements: Sequence[str], settings: Mapping, seed: int
    ) -> Self:
        """From a job's files, and the config's `studies`."""
        llama, qwen = map(load_profile, profiles)
        measured = {each.testbed.name: each for each in map(Measurements.load, measurements)}
        seeds = tuple(range(seed, seed + settings["seeds"]))
        return cls(llama, qwen, measured, seeds, settings["duration_s"], settings["scenarios"])

    @property
    def profiles(self) -> tuple[Profile, Profile]:
        return self.llama, self.qwen

    def measured(self) -> list[tuple[Profile, Measurements]]:
        """The testbeds that have published runs."""
        known = (profile for profile in self.profiles if profile.name in self.measurements)
        return [(profile, self.measurements[profile.name]) for profile in known]

    def require_measured(self) -> list[tuple[Profile, Measurements]]:
        if not self.measurements:
            raise InputError("This needs the paper's real runs: add --config published=download.")
        return self.measured()


@dataclass(frozen=True)
class Finding:
    figure: Figure
    figure_data: pd.DataFrame
    table: pd.DataFrame
    # What is measured and what simulated, on what, and under which assumptions.
    provenance: str
    headings: Mapping[str, str] | None = None

    def save(self, figure_path: str | Path, table_path: str | Path) -> None:
        save_figure(self.figure, self.figure_data, figure_path, self.provenance)
        save_table(self.table, table_path, self.provenance, self.headings)


def short_name(profile: Profile) -> str:
    return "Llama" if "llama" in profile.name else "Qwen"
