"""What was measured on one testbed: a folder with `testbed.json` and four CSV tables."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from loratwin.files import read_document, write_document
from loratwin.profile import Testbed
from loratwin.stored_tables import damaged, read_stored_table
from loratwin.transaction import replacing_files

COLUMNS: dict[str, dict[str, str]] = {
    # A row for each server start. A refusal has no kv_tokens.
    "capacity": {"slots": "int64", "max_rank": "int64", "starts": "bool", "kv_tokens": "float64"},
    # A row for each group of like engine steps, without adapter loads; slots is 0 without LoRA.
    "steps": {
        "benchmark": "str",
        "slots": "int64",
        "max_rank": "int64",
        "decode_tokens": "float64",
        "prefill_tokens": "float64",
        "context_tokens": "float64",
        "adapters": "float64",
        "waiting": "float64",
        "skipped": "float64",
        "steps": "int64",
        "step_ms": "float64",
    },
    "loads": {
        "rank": "int64",
        "max_rank": "int64",
        "loads": "int64",
        "from_cpu_ms": "float64",
        "from_disk_ms": "float64",
    },
    # A row for each timed open-loop run. A refusal to start has no figures.
    "runs": {
        "split": "str",  # fit or test
        "rates": "str",
        "ranks": "str",
        "adapters": "int64",
        "slots": "int64",
        "max_rank": "int64",
        "status": "str",  # ok, starved or no_memory
        "client_behind": "bool",  # the client could not send at the offered rate
        "queue_full": "bool",  # the queue reached the testbed's ceiling
        **dict.fromkeys(
            (
                "duration_s",
                "offered_req_s",
                "offered_tok_s",
                "asked_output_tokens",  # mean of what requests asked for
                "finished",
                "total_tok_s",
                "output_tok_s",
                "mean_ttft_ms",
                "p50_ttft_ms",
                "p99_ttft_ms",
                "mean_tpot_ms",
                "p99_tpot_ms",
                "mean_itl_ms",
                "kv_tokens",
                "mean_running",
                "mean_waiting",
                "max_waiting",
                "mean_kv_share",
                "preemptions",
                # The paper's own twin on the same run, where it logged one.
                "paper_total_tok_s",
                "paper_itl_ms",
                "paper_ttft_ms",
                "paper_wall_s",
            ),
            "float64",
        ),
    },
}
# Only live profiling knows these.
OPTIONAL_COLUMNS: dict[str, dict[str, str]] = {
    "steps": {
        "schedule_ms": "float64",  # the scheduler's part of the step
        "prefill_pairs": "float64",  # Σ chunk × (tokens done + chunk / 2) over its prompts
    },
    "runs": {
        "seed": "int64",  # with it, the twin draws the very requests that the client sent
        "warm": "bool",  # every adapter had been used before the run
        "p99_client_lag_ms": "float64",
    },
}
FILES = ("testbed.json", *(f"{name}.csv" for name in COLUMNS))
_WORDS = {"split": ("fit", "test"), "status": ("ok", "starved", "no_memory")}
_POSITIVE = ("step_ms", "duration_s")
_LARGEST = 1e12
_MEND = "Measure or import it again."


@dataclass(frozen=True)
class Measurements:
    testbed: Testbed
    capacity: pd.DataFrame
    steps: pd.DataFrame
    loads: pd.DataFrame
    runs: pd.DataFrame

    def save(self, folder: str | Path) -> None:
        with replacing_files(Path(folder), FILES) as scratch:
            write_document(scratch / "testbed.json", self.testbed)
            for name, columns in COLUMNS.items():
                table = getattr(self, name)
                present = [column for column in OPTIONAL_COLUMNS.get(name, {}) if column in table]
                table = table.reindex(columns=[*columns, *present])
                table.to_csv(scratch / f"{name}.csv", index=False, float_format="%.8g")

    @classmethod
    def load(cls, folder: str | Path) -> "Measurements":
        folder = Path(folder)
        testbed = read_document(folder / "testbed.json", Testbed, "testbed description")
        tables = {name: _read_table(folder / f"{name}.csv", name) for name in COLUMNS}
        return cls(testbed, **tables)


def _read_table(path: Path, name: str) -> pd.DataFrame:
    optional = OPTIONAL_COLUMNS.get(name, {})
    columns = COLUMNS[name] | optional
    table = read_stored_table(path, COLUMNS[name], _MEND, optional)
    table = table[[column for column in columns if column in table]]
    for column, values in table.items():
        if column in _WORDS:
            is_bad = ~values.isin(_WORDS[column])
        elif columns[column] in ("int64", "float64"):
            is_bad = (values < 0) | (values > _LARGEST) | (values == 0) & (column in _POSITIVE)
        else:
            is_bad = values.isna()
        if name in ("steps", "loads") and column not in optional:
            is_bad |= values.isna()
        if is_bad.any():
            row = int(is_bad.argmax())
            raise damaged(path, f"row {row + 1} has {column} {values[row]}", _MEND)
    return table
