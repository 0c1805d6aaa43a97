"""A user's project: their config and additions, over the workflow that the package ships."""

import hashlib
import os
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

_USERS_FILES = [
    *("config.yaml", "workflow/quick.yaml", "workflow/one_node.sbatch"),
    *("profiles/default/config.yaml", "profiles/slurm/config.yaml"),
    *("examples/adapters.csv", "examples/requests.csv.gz"),
]
# The checksum and the name of every file that an earlier release wrote into a project.
_RELEASED = Path(__file__).with_name("released.sha256")
# What runs only with the release that wrote it.
_CODE = (
    "Snakefile",
    *(f"workflow/{name}" for name in ("rules", "scripts", "captions", "one_node")),
)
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
    released |= {
        (_checksum(SHIPPED / name), name) for name in _USERS_FILES if name != "config.yaml"
    }
    paths = {name: folder / name for _, name in released}
    # What lies behind a link may serve another project too.
    found = {name for name, path in paths.items() if path.is_file() and path.resolve() == path}
    unchanged = {name for name in found if (_checksum(paths[name]), name) in released}
    is_checkout = (folder / "src" / "loratwin").exists()
    if "Snakefile" in found and b"import WORKFLOW" in paths["Snakefile"].read_bytes():
        raise InputError(f"{folder} already takes the workflow from the installed loratwin.")
    if "Snakefile" not in found or not unchanged or is_checkout:
        raise InputError(f"{folder} is no project that `loratwin init` wrote. Give that folder.")

    data = (path for top in _DATA_FOLDERS for path in (folder / top).rglob("*") if path.is_file())
    changed = (found | {path.relative_to(folder).as_posix() for path in data}) - unchanged
    whole = tuple(
        top for top in (*_DATA_FOLDERS, "envs/") if any(n.startswith(top) for n in changed)
    )
    moved = sorted(name for name in changed if name.startswith(_CODE))
    for name in moved:
        aside = folder / SET_ASIDE / name
        if aside.exists() and _checksum(aside) != _checksum(paths[name]):
            raise InputError(f"{aside} would be overwritten. Rename {SET_ASIDE}/ first.")
        _copy(paths[name], aside)
    for name in {*moved, *unchanged} - {"Snakefile"}:
        if not name.startswith(whole):
            paths[name].unlink()
            with suppress(OSError):  # it holds more
                os.removedirs(paths[name].parent)
    write_project(folder)
    return sorted({*whole, *(n for n in changed if not n.startswith(whole + _CODE))}), moved


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _copy(source: Path, target: Path) -> None:
    """Without its permissions, which may be those of a read-only install."""
    with atomic_path(target) as scratch:
        shutil.copyfile(source, scratch)
