"""What was measured on one testbed: a folder with `testbed.json` and up to four CSV tables."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile, Testbed
from loratwin.core.storage.files import read_document, write_document
from loratwin.core.storage.stored_tables import damaged, read_stored_table
from loratwin.core.storage.transaction import replacing_files
from loratwin.measure.observation import Observation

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
    _: KW_ONLY
    # What was seen from outside, and the estimate that it corrects. Neither is saved.
    observations: tuple[Observation, ...] = ()
    estimate: Profile | None = None

    @classmethod
    def of_observations(
        cls, estimate: Profile, observations: Sequence[Observation], name: str, origin: str
    ) -> "Measurements":
        for config in (each.config for each in observations):
            if not estimate.starts(config.slots, config.max_rank or 1, config.max_model_len):
                raise InputError(
                    f"By the estimate, {config.slots} slots leave no room for a request "
                    f"of {config.max_model_len:,} tokens. Correct the flags, or give --kv-tokens."
                )
        fields = {key: getattr(estimate, key) for key in Testbed.model_fields}
        testbed = Testbed.model_validate(fields | {"name": name, "origin": origin})
        tables = map(_empty_table, COLUMNS)
        return cls(testbed, *tables, observations=tuple(observations), estimate=estimate)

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
        return cls(testbed, *tables.values())


def _empty_table(name: str) -> pd.DataFrame:
    return pd.DataFrame(columns=list(COLUMNS[name])).astype(COLUMNS[name])


def _read_table(path: Path, name: str) -> pd.DataFrame:
    if not os.path.lexists(path):
        return _empty_table(name)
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
