"""Each finished measurement, stored at once so that a rerun never repeats it."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loratwin.core.errors import InputError
from loratwin.core.storage.files import MAX_DOCUMENT_BYTES, read_bytes, write_text
from loratwin.measure.live.efforts import effort_of
from loratwin.measure.live.models import model_config
from loratwin.measure.live.settings import ProfilingSettings

# Raise a device's number when its earlier measurements must not be resumed from.
_METHOD_VERSIONS = {"cpu": 2, "gpu": 3}


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def settings_digest(settings: ProfilingSettings) -> str:
    """Changes with whatever could change a measurement."""
    chosen = settings.model_dump(exclude={"name", "start_timeout_s", "request_timeout_s"})
    effort = effort_of(settings)._replace(start_s=0, start_slot_s=0, benchmarks_s=0)
    method = _METHOD_VERSIONS[settings.device]
    return digest_of(method, chosen, model_config(settings.model), repr(effort))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path, MAX_DOCUMENT_BYTES))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged. Delete it, and profile again.") from error


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def __getitem__(self, name: str) -> Any:
        return read_json(self.folder / f"{name}.json")

    def __setitem__(self, name: str, value: Any) -> None:
        write_json(self.folder / f"{name}.json", value)

    def get(self, name: str) -> Any:
        if name not in self:
            return None
        return self[name]

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self:
            self[name] = measure()
        return self[name]
