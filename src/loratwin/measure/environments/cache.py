"""Folders that are built once, by one process, and are either whole or absent."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from loratwin.core.errors import InputError
from loratwin.core.progress import note

_COMPLETE = ".complete"


def cache_root() -> Path:
    if chosen := os.environ.get("LORATWIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return user_cache_path("loratwin")


def _folder(name: str, key: str) -> Path:
    return cache_root() / "vllm" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def is_cached(name: str, key: str) -> bool:
    return os.access(_folder(name, key) / _COMPLETE, os.F_OK)


def cached_folder(name: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `name` and `key`, which `fill` fills if nobody has yet.

    A virtual environment cannot be moved, so it is built in place and marked when whole.
    """
    folder = _folder(name, key)
    try:
        if (folder / _COMPLETE).exists():  # before any write, so that a read-only cache works
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_name(f"{folder.name}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            note(f"Waiting for another process that is building {name}.")
            held = lock.acquire()
        with held:
            if not (folder / _COMPLETE).exists():
                _fill_or_remove(folder, fill)
    except OSError as error:
        raise InputError(
            f"Cannot build {folder}: {error}. Free space, or set LORATWIN_CACHE to another folder."
        ) from error
    return folder


def _fill_or_remove(folder: Path, fill: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what a killed builder left
    folder.mkdir()
    try:
        fill(folder)
        (folder / _COMPLETE).touch()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
