"""A user's project: their config and additions, over the workflow that the package ships."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.core.storage.files import atomic_path

_PACKAGE = Path(__file__).parents[2]
# A wheel carries the checkout's top level inside the package.
SHIPPED = _PACKAGE / "checkout" if (_PACKAGE / "checkout").is_dir() else _PACKAGE.parents[1]
WORKFLOW = SHIPPED / "Snakefile"
SET_ASIDE = "before-upgrade"

_BATCH_SCRIPT = "workflow/one_node.sbatch"
_USERS_FILES = [
    *("config.yaml", "workflow/quick.yaml", _BATCH_SCRIPT),
    *("profiles/default/config.yaml", "profiles/slurm/config.yaml"),
    *("examples/adapters.csv", "examples/requests.csv.gz"),
]
# The checksum and the name of every file that an earlier release wrote into a project.
_RELEASED = Path(__file__).with_name("released.sha256")
# What runs only with the release that wrote it.
_CODE = re.compile(r"Snakefile|workflow/(rules/|scripts/|captions/|one_node)")
# A project's copy of one of these replaces the package's as a whole.
_DATA_FOLDERS = ("results/expected/", "resources/cpu-micro-llama/", "resources/lora-kernels/")


def own_or_shipped(path: str | Path) -> Path:
    """The project's file or folder of this name, or else the package's if it has one."""
    return SHIPPED / path if not Path(path).exists() and (SHIPPED / path).exists() else Path(path)


def write_project(folder: Path) -> None:
    """Write those of the user's files that `folder` lacks, and last the Snakefile."""
    for name in _USERS_FILES:
        if not os.path.lexists(folder / name):
            _copy(SHIPPED / name, folder / name)
    _copy(SHIPPED / "workflow" / "project.smk", folder / "Snakefile")


def upgrade_project(folder: Path) -> tuple[list[str], list[str]]:
    """Remove an earlier release's copy of the workflow. A run that is cut short can be repeated.

    Returns what the user had changed: that which stays in use, and that moved to `SET_ASIDE`.
    """
    folder = folder.resolve()
    released = {tuple(line.split()) for line in _RELEASED.read_text().splitlines()}
    released.add((_checksum(SHIPPED / _BATCH_SCRIPT), _BATCH_SCRIPT))  # from a run cut short
    paths = {name: folder / name for _, name in released}
    # What lies behind a link may serve another project too.
    found = {name for name, path in paths.items() if path.is_file() and path.resolve() == path}
    unchanged = {name for name in found if (_checksum(paths[name]), name) in released}
    if "Snakefile" in found and b"import WORKFLOW" in paths["Snakefile"].read_bytes():
        raise InputError(f"{folder} already takes the workflow from the installed loratwin.")
    if "Snakefile" not in found or not unchanged or (folder / "src" / "loratwin").exists():
        raise InputError(f"{folder} is no project that `loratwin init` wrote. Give that folder.")

    data = (path for top in _DATA_FOLDERS for path in (folder / top).rglob("*") if path.is_file())
    changed = (found | {path.relative_to(folder).as_posix() for path in data}) - unchanged
    moved = sorted(filter(_CODE.match, changed))
    # One changed file keeps its whole folder, if that is used as a whole.
    wholes = (*_DATA_FOLDERS, "envs/")
    kept = {next(filter(name.startswith, wholes), name) for name in changed.difference(moved)}
    for name in moved:
        aside = folder / SET_ASIDE / name
        if aside.exists() and _checksum(aside) != _checksum(paths[name]):
            raise InputError(f"{aside} would be overwritten. Rename {SET_ASIDE}/ first.")
        _copy(paths[name], aside)
    for name in {*moved, *unchanged} - {"Snakefile"}:
        if not name.startswith(tuple(kept)):
            paths[name].unlink()
            with suppress(OSError):  # it holds more
                os.removedirs(paths[name].parent)
    write_project(folder)
    return sorted(kept), moved


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _copy(source: Path, target: Path) -> None:
    """Without its permissions, which may be those of a read-only install."""
    with atomic_path(target) as scratch:
        shutil.copyfile(source, scratch)
