"""The folder that `loratwin profile` writes, and which of the files there are an earlier run's."""

from pathlib import Path

from loratwin.core.profile import Profile, Testbed
from loratwin.core.storage.files import read_document, require_writable_folder
from loratwin.core.storage.outputs import OutputFolder, require_apart, require_own
from loratwin.core.storage.stored_tables import read_stored_table
from loratwin.measure.live.journal import read_json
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
    result = read_json(path)
    return isinstance(result, dict) and {"digest", "capacity"} <= result.keys()
