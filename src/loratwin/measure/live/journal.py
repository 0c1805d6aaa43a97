"""Each finished measurement, stored at once so that a rerun never repeats it, and all together."""

import hashlib
import json
from pathlib import Path
from typing import Any

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.profile import EngineSettings, Testbed
from loratwin.core.profile.engine import caches_prefixes
from loratwin.core.profile.versions import caches_prefixes_by_default, scheduler_behaviour
from loratwin.core.storage.files import read_json, write_text
from loratwin.measure.live.models import has_state, model_config, model_json, model_shape
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.start_plan import effort_of, plan_starts
from loratwin.measure.measurements import COLUMNS, OPTIONAL_COLUMNS, Measurements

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


def read_result(path: Path) -> Any:
    return read_json(path, "Delete it, and profile again.")


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def __getitem__(self, name: str) -> Any:
        return read_result(self.folder / f"{name}.json")

    def __setitem__(self, name: str, value: Any) -> None:
        write_json(self.folder / f"{name}.json", value)

    def get(self, name: str) -> Any:
        return self[name] if name in self else None  # noqa: SIM401


def collect(settings: ProfilingSettings, work_folder: str | Path) -> Measurements:
    paths = [Path(work_folder) / f"{start.name}.json" for start in plan_starts(settings)]
    results = [_finished_start(settings, path) for path in paths]
    tables = {}
    for name, required in COLUMNS.items():
        columns = required | OPTIONAL_COLUMNS.get(name, {})
        rows = [row for result in results for row in result[name]]
        tables[name] = pd.DataFrame(rows, columns=list(columns)).astype(columns)
    return Measurements(_testbed(settings, results, work_folder), **tables)


def _finished_start(settings: ProfilingSettings, path: Path) -> dict[str, Any]:
    if not path.exists():
        raise InputError(f"{path} is missing. Measure that start first.")
    result = read_result(path)
    if not isinstance(result, dict) or result.get("digest") != settings_digest(settings):
        raise InputError(f"{path} was measured with other settings. Measure that start again.")
    return result


def _testbed(
    settings: ProfilingSettings, results: list[dict[str, Any]], work_folder: str | Path
) -> Testbed:
    started = [result for result in results if result["server"]]
    if not started:
        raise InputError(f"Every start of {settings.name} ran out of memory. Use a smaller model.")
    kinds = {f"{r['device']} under vLLM {r['server']['engine']['vllm_version']}" for r in started}
    if len(kinds) > 1:
        raise InputError(
            f"{work_folder} mixes {' and '.join(sorted(kinds))}. Delete it, and measure on one."
        )
    last = started[-1]  # one with LoRA, if any started
    engine = last["server"]["engine"]
    # What the server said of itself overrules the defaults of its version.
    engine = scheduler_behaviour(engine["vllm_version"]) | engine
    # Measuring turns the cache off, but the user's own server will not.
    by_default = caches_prefixes_by_default(engine["vllm_version"], has_state(settings.model))
    engine["prefix_caching"] = caches_prefixes(settings.server_args, by_default)
    weights = "dummy" if settings.dummy_weights else "real"
    shape = model_shape(settings.model)
    return Testbed(
        name=settings.name,
        origin=f"Measured by loratwin with {weights} weights, at {settings.effort} effort.",
        device=last["device"],
        device_memory_gib=last["device_memory_gib"],
        model=shape.model_copy(update={"dtype_bytes": last["server"]["dtype_bytes"]}),
        model_json=model_json(settings.model),
        engine=EngineSettings(**engine),
        server_args=last["server_args"],
        request_lengths=effort_of(settings).lengths,
    )
