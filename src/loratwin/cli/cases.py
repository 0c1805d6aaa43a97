"""Cases to simulate, from flags or from a table, and their results."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile, load_profile
from loratwin.core.progress import note, progress
from loratwin.core.search.cautions import (
    estimate_warnings,
    outside_calibration,
    too_short,
    uncached_prefixes,
    unmeasured_attention,
)
from loratwin.core.storage.csvfile import csv_text
from loratwin.core.storage.files import write_text
from loratwin.core.tables.numerals import whole_number
from loratwin.core.twin import Outcome, ServerConfig, simulate
from loratwin.core.twin.simulation import scenario_setting
from loratwin.core.workload import Scenario, Workload

if TYPE_CHECKING:
    from loratwin.core.tables.table import Table

REQUIRED_COLUMNS = ("profile", "rates", "ranks", "adapters", "slots")
MAX_CASES = 100_000


@dataclass(frozen=True)
class Common:
    """What the flags set for every case."""

    duration_s: float
    seed: int
    server: dict[str, Any]  # further fields of the ServerConfig
    prefix_caching: bool | None = None
    shared_prefix_tokens: int = 0


@dataclass(frozen=True)
class Case:
    cells: dict[str, str]
    profile: Profile
    scenario: Scenario
    adapters: int
    slots: int
    duration_s: float
    seed: int
    server: dict[str, Any]  # further fields of its ServerConfig

    @classmethod
    def from_cells(
        cls,
        cells: dict[str, str],
        common: Common,
        find_profile: Callable[[str], Profile] = load_profile,
    ) -> "Case":
        case = cls(
            cells,
            find_profile(cells["profile"]).with_prefix_caching(common.prefix_caching),
            Scenario.parse(cells["rates"], cells["ranks"], common.shared_prefix_tokens),
            whole_number("adapters", cells["adapters"]),
            whole_number("slots", cells["slots"]),
            common.duration_s,
            whole_number("seed", cells["seed"]) if cells.get("seed") else common.seed,
            common.server,
        )
        case._setting()  # refuse a bad case before any has run
        return case

    def simulate(self) -> Outcome:
        return simulate(self.profile, *self._setting())

    def warnings(self, outcome: Outcome) -> list[str]:
        extent = (self.adapters, self.slots, max(self.scenario.ranks), outcome.offered_req_s)
        return [
            *estimate_warnings(self.profile, has_lora=True),
            *outside_calibration(self.profile, *extent),
            *unmeasured_attention(self.profile, self.profile.lengths.prompt_tokens),
            *uncached_prefixes(self.profile, self.scenario.shared_prefix_tokens > 0),
            *too_short(outcome),
        ]

    def result_row(self, outcome: Outcome) -> dict:
        numbers = {"adapters": self.adapters, "slots": self.slots, "seed": self.seed}
        figures, cells = outcome.summary(), {}
        for name, text in self.cells.items():
            is_taken = name in figures
            while is_taken:  # so that the user's own column is kept
                name = f"given_{name}"
                is_taken = name in self.cells
            cells[name] = text
        return {**cells, **numbers, **figures}

    def _setting(self) -> tuple[Workload, ServerConfig]:
        workload, server = scenario_setting(
            self.profile, self.scenario, self.adapters, self.slots, self.duration_s, self.seed
        )
        return workload, replace(server, **self.server)


def read_cases(path: Path, common: Common, encoding: str | None = None) -> list[Case]:
    from loratwin.core.tables.read import (
        read_tables,
    )  # one case from flags starts sooner without it

    tables, assumed = read_tables(
        [path],
        REQUIRED_COLUMNS.__contains__,
        _require_columns,
        keep_unknown=True,
        encoding=encoding,
        max_rows=MAX_CASES,
    )
    keys = dict.fromkeys((key for table in tables for key in table.keys), "")
    rows = [(table, line, keys | cells) for table in tables for line, cells in table.rows()]
    if not rows:
        raise InputError(f"{path} has 0 cases. Give from 1 to {MAX_CASES:,}.")
    if assumed:
        note(f"Assumed: {' '.join(assumed)}")

    @cache
    def find_profile(name: str) -> Profile:
        beside_table = path.parent / name
        use_beside = not Path(name).is_file() and beside_table.is_file()
        return load_profile(beside_table if use_beside else name)

    cases = []
    for table, line, cells in rows:
        try:
            if re.search(r"\d,\d", cells["rates"]) and "." not in cells["rates"]:
                raise InputError(
                    f"rates is {cells['rates']!r}: separate rates with spaces, and write decimals "
                    "with a point."
                )
            cases.append(Case.from_cells(cells, common, find_profile))
        except (InputError, OSError) as error:
            raise table.refuse(line, str(error)) from error
    return cases


def _require_columns(table: "Table") -> None:
    if missing := [name for name in REQUIRED_COLUMNS if name not in table.keys]:
        raise InputError(
            f"{table.name} has no column {missing[0]!r}. "
            f"Give a header with: {', '.join(REQUIRED_COLUMNS)}."
        )


def result_rows(cases: list[Case], jobs: int) -> list[dict]:
    # Threads suffice, since the compiled loop runs without the interpreter's lock.
    pool = ThreadPoolExecutor(jobs)
    try:
        rows = pool.map(lambda case: case.result_row(case.simulate()), cases)
        return list(progress(rows, "Simulating", len(cases)))
    finally:
        pool.shutdown(cancel_futures=True)


def write_results(rows: list[dict], path: Path | None) -> None:
    text = csv_text(rows, list(rows[0]))
    if path is None:
        print(text, end="")
    else:
        write_text(path, text)
        note(f"Wrote {len(rows):,} simulated {'case' if len(rows) == 1 else 'cases'} to {path}")
