"""The folders that `loratwin profile` and `calibrate` write, and which files there are theirs."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile, Testbed
from loratwin.core.storage.csvfile import csv_text
from loratwin.core.storage.files import read_document, require_writable_folder, write_text
from loratwin.core.storage.outputs import (
    OutputFolder,
    require_apart,
    require_outside,
    require_own,
    with_contents,
)
from loratwin.core.storage.stored_tables import read_stored_table
from loratwin.measure.live.journal import read_result
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.start_plan import plan_starts
from loratwin.measure.measurements import COLUMNS, FILES


def measurements_folder(out: Path) -> OutputFolder:
    return OutputFolder(out / "measurements", "measurements", FILES, _is_of_measurements)


def profile_folder(out: Path) -> OutputFolder:
    return OutputFolder(out, "profile", ("profile.json",), _is_measured_profile)


def require_results_folder(settings: ProfilingSettings, out: Path) -> None:
    """Refuse before measuring. All else in `work/` has a digest in its path, so cannot collide."""
    inputs = [Path(settings.model).expanduser()]
    profile_folder(out).require_replaceable(inputs)
    measurements_folder(out).require_replaceable(inputs)
    require_writable_folder(out / "work")
    for path in (out / "work" / f"{start.name}.json" for start in plan_starts(settings)):
        require_apart(inputs, [path])
        require_own(path, _is_finished_start)


def _is_of_measurements(path: Path) -> bool:
    _read_testbed(path.parent)
    return path.suffix == ".json" or read_stored_table(path, COLUMNS[path.stem]) is not None


def _is_measured_profile(path: Path) -> bool:
    _read_testbed(path.with_name("measurements"))
    return read_document(path, Profile, "profile").origin.startswith("Measured by loratwin")


def _read_testbed(folder: Path) -> Testbed:
    return read_document(folder / "testbed.json", Testbed, "testbed description")


def _is_finished_start(path: Path) -> bool:
    result = read_result(path)
    return isinstance(result, dict) and {"digest", "capacity"} <= result.keys()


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
