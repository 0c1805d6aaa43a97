"""CSV tables that loratwin wrote itself, checked for damage as they are read back."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.storage.files import read_bytes

MAX_STORED_TABLE_BYTES = 256 * 2**20
REBUILD = "Delete it, and run the pipeline again."


def read_stored_table(
    path: str | Path,
    columns: Mapping[str, str],
    mend: str = REBUILD,
    optional: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """`columns` must be there and `optional` may, with those types. # starts a comment line."""
    content = read_bytes(path, MAX_STORED_TABLE_BYTES)
    try:
        lines = [line for line in content.decode("utf-8-sig").splitlines() if line[:1] != "#"]
        # pandas would fill a row that was cut short with NaN.
        widths = {len(row) for row in csv.reader(lines) if row}
        if len(widths) != 1 or b"\0" in content or not content.endswith(b"\n"):
            raise ValueError("its rows are cut short, or differ in length")
        table = pd.read_csv(io.StringIO("\n".join(lines)), dtype={**columns, **(optional or {})})
        if missing := [name for name in columns if name not in table]:
            raise ValueError(f"it has no column {missing[0]!r}")
    except (ValueError, OverflowError, TypeError, csv.Error) as error:
        raise damaged(path, str(error), mend) from error
    return table


def damaged(path: str | Path, reason: str, mend: str = REBUILD) -> InputError:
    return InputError(f"{path} is damaged ({reason.strip().rstrip('.')}). {mend}")
