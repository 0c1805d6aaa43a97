"""Replacing several files of a folder in one step, and leaving its other files alone.

The folder itself cannot be swapped, since it may be a mount or the shell's working folder. So each
name briefly becomes a link through `current`, which one rename turns from the old files to the
new. Whenever the process dies, the names show all of the old files or all of the new.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from loratwin.core.errors import InputError

STAGE = ".loratwin-writing"
_NO_SYMLINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


@contextmanager
def replacing_files(
    folder: Path, names: Sequence[str], check: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yield an empty folder. Its files replace `names` in `folder`; those that it lacks go.

    `check` runs just before the change, while no other writer can make one.
    """
    is_new, stage = not os.path.lexists(folder), folder / STAGE
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _settle(folder)
            try:
                (stage / "new").mkdir(parents=True)
                yield stage / "new"
                check()
                _switch(folder, names)
            finally:
                _settle(folder)
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise InputError(
            f"Cannot write in {folder}: {cause.strerror or cause}. "
            "Free space or choose another path."
        ) from error
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if nothing came of it


def recover(folder: Path) -> None:
    """Tidy up after a writer that was killed. What the names show stays the same."""
    if (folder / STAGE).is_dir():
        with _locked(folder):
            _settle(folder)


def _switch(folder: Path, names: Sequence[str]) -> None:
    stage = folder / STAGE
    (stage / "old").mkdir()
    for name in names:
        if (folder / name).exists():
            shutil.copy2(folder / name, stage / "old" / name)
    for path in stage.glob("*/*"):
        with path.open("rb") as stream:
            os.fsync(stream.fileno())  # some file systems report a full disk only now
    try:
        (stage / "current").symlink_to("old")
    except OSError as error:
        if error.errno not in _NO_SYMLINKS:
            raise
        for name in names:  # as on FAT, where quick renames are the best there is
            _move_or_remove(stage / "new" / name, folder / name)
        return
    for name in names:
        _link(folder / name, Path(STAGE, "current", name), stage)
    _link(stage / "current", Path("new"), stage)


def _settle(folder: Path) -> None:
    """Turn the links back into the plain files that they show."""
    stage = folder / STAGE
    if not stage.is_dir():
        return
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == Path(STAGE, "current", path.name):
            _move_or_remove(stage / "current" / path.name, path)
    shutil.rmtree(stage)


def _link(path: Path, target: Path, stage: Path) -> None:
    (stage / "link").symlink_to(target)
    (stage / "link").replace(path)


def _move_or_remove(source: Path, path: Path) -> None:
    if source.exists():
        source.replace(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder itself is locked, so that no lock file is left among the user's."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
