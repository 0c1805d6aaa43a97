"""The folder of a profile that was calibrated on observations."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.storage.csvfile import csv_text
from loratwin.core.storage.files import write_text
from loratwin.core.storage.outputs import OutputFolder, require_outside, with_contents


def require_calibration_folder(out: Path, logs: Sequence[Path], others: Sequence[Path]) -> None:
    if out.suffix == ".json":
        raise InputError(f"--out is {out}. Give a folder, in which profile.json is written.")
    logs = with_contents(logs)
    require_outside(out, logs)
    _folder(out).require_replaceable([*logs, *others])


def save_calibration(profile: Profile, compared: pd.DataFrame, out: Path) -> None:
    rows = compared.round(3).astype(object).where(compared.notna(), None).to_dict("records")
    with _folder(out).replacing() as scratch:
        profile.save(scratch / "profile.json")
        write_text(scratch / "observations.csv", csv_text(rows, list(compared)))


def _folder(out: Path) -> OutputFolder:
    """Only its checksums show a file to be an earlier calibration's."""
    return OutputFolder(out, "calibration", ("profile.json", "observations.csv"), lambda _: False)
