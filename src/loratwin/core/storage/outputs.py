"""What a command may overwrite: never an input, and in a folder only loratwin's own files."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from loratwin.core.errors import InputError
from loratwin.core.storage.files import (
    Frozen,
    read_document,
    require_writable_folder,
    write_document,
)
from loratwin.core.storage.transaction import recover, replacing_files

# Far more than the reader takes, so that a mistyped `/` is not walked to its end.
_MOST_LISTED = 200_000


class Checksums(Frozen):
    """The files that a command wrote in a folder, by name."""

    format_version: int = Field(default=1, ge=1)
    sha256: dict[str, str]


@dataclass(frozen=True)
class OutputFolder:
    """The files `names` in `path`, which one command writes together, with their checksums."""

    path: Path
    kind: str
    names: tuple[str, ...]
    # Tells loratwin's files by their content, in a folder that has no checksums.
    recognise: Callable[[Path], bool]

    def require_replaceable(self, inputs: Iterable[Path] = ()) -> None:
        require_writable_folder(self.path)
        recover(self.path)
        require_apart(inputs, [self.path / name for name in self.names])
        self._require_own()

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty folder, whose files then replace the earlier ones in one step."""
        names = (*self.names, self._checksums.name)
        with replacing_files(self.path, names, self._require_own) as scratch:
            yield scratch
            sha256 = {path.name: _sha256(path) for path in sorted(scratch.iterdir())}
            write_document(scratch / self._checksums.name, Checksums(sha256=sha256))

    @property
    def _checksums(self) -> Path:
        return self.path / f".loratwin-{self.kind}.json"

    def _require_own(self) -> None:
        is_own = self.recognise
        if os.path.lexists(self._checksums):
            require_own(self._checksums, lambda path: bool(_read_checksums(path)))
            sha256 = _read_checksums(self._checksums)
            is_own = lambda path: sha256.get(path.name) == _sha256(path)  # noqa: E731
        for name in self.names:
            require_own(self.path / name, is_own)


def require_own(path: Path, is_own: Callable[[Path], bool]) -> None:
    """Refuse unless `path` is free, or a file that `is_own` can read and accepts."""
    try:
        if not os.path.lexists(path) or (path.is_file() and is_own(path)):
            return
    except (OSError, ValueError):
        pass
    raise InputError(
        f"{path} would be overwritten, and it is not this command's earlier output, or was "
        "changed since. Move it, or give another --out."
    )


def require_replaceable_file(path: Path, inputs: Iterable[Path]) -> None:
    """For an --out that names one file, which may be anything but an input."""
    # /dev/stdout passes for a plain file when it is redirected to one.
    if path.exists() and (not path.is_file() or path.parent == Path("/dev")):
        raise InputError(f"--out is {path}, which is no plain file. Give a file's name.")
    require_writable_folder(path.parent)
    require_apart(inputs, [path])


def require_apart(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Files are compared by identity, so no link or other spelling hides an input."""
    existing = {identity: path for path in outputs if (identity := _identity(path))}
    for source in inputs:
        if (identity := _identity(source)) and (path := existing.get(identity)):
            alias = "an input" if source == path else f"the same file as the input {source}"
            raise InputError(f"{path} would be overwritten, and is {alias}. Give another --out.")


def require_outside(out: Path, logs: Iterable[Path]) -> None:
    """`logs` are files and folders, all of whose content is read."""
    real = Path(os.path.realpath(out))
    around = set(map(_identity, (real, *real.parents))) - {None}
    for folder in logs:
        if _identity(folder) in around and folder.is_dir():
            raise InputError(
                f"{out} is inside {folder}, whose files are read as logs, so the next run would "
                "read the plan too. Give an --out outside that folder."
            )


def with_contents(paths: Iterable[Path]) -> list[Path]:
    """`paths`, and all that is not hidden in the folders among them, also behind links."""
    found, seen = list(paths), set()
    for path in found:
        if os.access(path, os.R_OK) and path.is_dir() and _identity(path) not in seen:
            seen.add(_identity(path))
            found += sorted(path.glob("[!.]*"))
        if len(found) > _MOST_LISTED:
            break
    return found


def _identity(path: Path) -> tuple[int, int] | None:
    # Both spellings, since `absent/../log.csv` comes to exist once its folders are made.
    for spelling in (path, os.path.realpath(path)):
        try:
            status = Path(spelling).stat()
        except OSError:
            continue
        return status.st_dev, status.st_ino
    return None


def _read_checksums(path: Path) -> dict[str, str]:
    return read_document(path, Checksums, "list of checksums").sha256


def _sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
