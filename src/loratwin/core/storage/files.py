"""Atomic writes, and versioned JSON documents."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from loratwin.core.errors import InputError

MAX_DOCUMENT_BYTES = 64 * 2**20


class Frozen(BaseModel):
    """A stored value: immutable, finite, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


Document = TypeVar("Document", bound=BaseModel)


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffix; what is written there then replaces `path`."""
    path = Path(path)
    scratch = path.parent / f".{os.getpid()}.{path.name}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        if scratch.is_dir() and path.is_dir():
            shutil.rmtree(path)
        scratch.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Free space or choose another path."
        ) from error
    finally:
        if os.path.isdir(scratch):  # noqa: PTH112 - unlike Path, it never raises
            shutil.rmtree(scratch)
        elif os.path.lexists(scratch):
            scratch.unlink()


def require_writable_folder(folder: Path) -> None:
    """Refuse before long work, and create nothing."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(
            f"Cannot write in {folder}: {nearest} is no writable folder. Give another."
        )


def write_text(path: str | Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_document(path: str | Path, document: BaseModel) -> None:
    write_text(path, document.model_dump_json(indent=2) + "\n")


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    try:
        with Path(path).open("rb") as stream:
            content = stream.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(content) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes // 2**20} MiB. Check the path.")
    return content


def read_json(path: str | Path, mend: str) -> object:
    content = read_bytes(path, MAX_DOCUMENT_BYTES)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). {mend}") from error


def read_document(path: str | Path, kind: type[Document], noun: str) -> Document:
    """Read JSON as `kind`, whose `format_version` defaults to the newest version known."""
    fields = read_json(path, f"Give a whole {noun}.")
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so it is no {noun}. Check the path.")
    newest = kind.model_fields["format_version"].default
    if version > newest:
        raise InputError(
            f"{path} is a {noun} of format {version}, and this loratwin reads up to {newest}. "
            "Upgrade loratwin."
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}. Mend that key of the {noun}.") from error


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    text = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    text = text.removeprefix("Value error, ").rstrip(".")
    return f"{key}: {text}" if key else text
