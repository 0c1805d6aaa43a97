"""One server start, and everything that it allows to be measured."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from loratwin.core.progress import note
from loratwin.measure.live import launch, microbenchmarks, timed_runs
from loratwin.measure.live.bench import Bench
from loratwin.measure.live.gpus import Claim, Gpu, claimed, usable_devices, visible_gpus
from loratwin.measure.live.journal import Journal, digest_of, settings_digest, write_json
from loratwin.measure.live.launch import prepare_adapters, prepare_model
from loratwin.measure.live.models import model_shape
from loratwin.measure.live.node_check import check_node
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.start_plan import (
    AdapterPool,
    Start,
    TimedRun,
    effort_of,
    find_start,
    plan_starts,
)
from loratwin.measure.live.vllm_process import Launch, OutOfMemory, serving

_BENCHMARKS = {
    "loads": microbenchmarks.measure_loads,  # first, while the order of vLLM's caches is known
    "decode": microbenchmarks.measure_decode,
    "prefill": microbenchmarks.measure_prefill,
    "queue": microbenchmarks.measure_queue,
}


def measure_start(settings: ProfilingSettings, start_name: str, work_folder: str | Path) -> None:
    """Measure what is still missing of one start, and then write `<start_name>.json`."""
    start, work = find_start(settings, start_name), Path(work_folder).absolute()
    model_shape(settings.model)  # refuse a wrong model before anything is built
    is_measured = _is_measured(settings, start, work)
    devices = usable_devices(settings.gpus) if is_measured else check_node(settings, [start], work)
    digest, device = settings_digest(settings), devices[0]
    journal = _journal(settings, start, work, device)
    if is_measured:
        note(f"{start.name}: already measured.")
    else:
        vllm = launch.find_vllm(settings)
        with _exit_on_sigterm(), claimed(devices, max(1, settings.gpus)) as claim:
            prepare = partial(_launch, settings, start, work, journal.folder, vllm, claim)
            try:
                _serve_and_measure(settings, start, prepare, journal)
            except OutOfMemory as reason:
                note(f"{start.name}: out of memory ({reason}), which is recorded.")
                journal["out_of_memory"] = str(reason)
    result = {
        "digest": digest,
        "device": device.name if settings.gpus < 2 else f"{settings.gpus} × {device.name}",
        "device_memory_gib": device.memory_gib * max(1, settings.gpus),
        "server_args": launch.shared_args(settings),
    }
    write_json(work / f"{start.name}.json", result | _tables(start, journal))


def check_remaining(settings: ProfilingSettings, work_folder: str | Path) -> None:
    """Check the node for all the starts left, so that the last does not fail an hour from now."""
    work = Path(work_folder).absolute()
    if starts := [each for each in plan_starts(settings) if not _is_measured(settings, each, work)]:
        check_node(settings, starts, work)


def _journal(settings: ProfilingSettings, start: Start, work: Path, device: Gpu) -> Journal:
    return Journal(work / "starts" / start.name / digest_of(settings_digest(settings), device.name))


def _is_measured(settings: ProfilingSettings, start: Start, work: Path) -> bool:
    devices = visible_gpus() if settings.gpus else usable_devices(0)
    return bool(devices) and _is_complete(start, _journal(settings, start, work, devices[0]))


def _names(start: Start) -> list[str]:
    return [*_BENCHMARKS, *(f"run{number}" for number in range(len(start.runs)))]


def _is_complete(start: Start, journal: Journal) -> bool:
    return "out_of_memory" in journal or all(name in journal for name in _names(start))


def _launch(
    settings: ProfilingSettings,
    start: Start,
    work: Path,
    folder: Path,
    vllm: Path,
    claim: Claim,
    max_model_len: int | None,
) -> Launch:
    variables = launch.server_environment(settings, vllm, claim.devices)
    model = prepare_model(settings, folder)
    words = [str(vllm), "serve", str(model), *launch.measuring_args(settings, max_model_len)]
    if start.slots:
        adapters = prepare_adapters(settings, work, model, vllm, variables)
        words += launch.lora_args(start, AdapterPool(start), adapters)
    write_json(folder / "command.json", words)
    note(f"{start.name}: starting vLLM, with its log in {folder / 'server.log'}")
    return Launch(words, variables, folder, claim.descriptors, settings.start_timeout_s)


def _serve_and_measure(
    settings: ProfilingSettings,
    start: Start,
    prepare: Callable[[int | None], Launch],
    journal: Journal,
) -> None:
    def attempt(long_len: int | None) -> None:
        with serving(prepare(long_len)) as server:
            bench = Bench(server, start, effort_of(settings), settings.request_timeout_s)
            engine = bench.description["engine"]
            if long_len:  # the profile states the limit that all starts share
                engine = engine | {"max_model_len": launch.usual_model_len(settings)}
            journal["server"] = bench.description | {"engine": engine}
            _measure(bench, journal)

    if long_len := launch.long_model_len(settings, start):
        try:
            return attempt(long_len)
        except OutOfMemory:
            note(f"{start.name}: out of memory with {long_len:,} tokens, so starting with fewer.")
    return attempt(None)


def _measure(bench: Bench, journal: Journal) -> None:
    start = bench.start
    note(f"{start.name}: up, with {bench.kv_tokens:,} KV tokens.")
    microbenchmarks.warm_up(bench)
    for name, benchmark in _BENCHMARKS.items():
        if name not in journal:
            journal[name] = benchmark(bench)
    for number, run in enumerate(start.runs):
        if f"run{number}" in journal:
            continue
        if "probe" not in journal:
            journal["probe"] = timed_runs.probe_capacity(bench)
        journal[f"run{number}"] = tables = timed_runs.measure_run(bench, run, journal["probe"])
        row = tables["runs"][0]
        note(
            f"{start.name}: run {number + 1} of {len(start.runs)} at {row['offered_req_s']:.3g} "
            f"requests/s served {row['total_tok_s']:,.0f} of {row['offered_tok_s']:,.0f} tokens/s."
        )
        if row["client_behind"]:
            note(
                f"Warning: the client fell {row['p99_client_lag_ms']:,.0f} ms behind its schedule "
                "(p99), so that run is not fitted on. Give the job more CPU cores."
            )


def _tables(start: Start, journal: Journal) -> dict[str, Any]:
    server = journal.get("server")
    capacity = {"slots": start.slots, "max_rank": start.max_rank, "starts": server is not None}
    capacity["kv_tokens"] = server and server["kv_tokens"]
    tables: dict[str, Any] = {"capacity": [capacity], "steps": [], "loads": [], "runs": []}
    for name in filter(journal.__contains__, _names(start)):
        for table, rows in journal[name].items():
            tables[table] += rows
    reason = journal.get("out_of_memory")
    if reason and start.slots:
        # The run in progress; otherwise a nominal one, so that the twin's verdict is checked.
        if "probe" in journal:
            run, capacity_per_s = start.runs[len(tables["runs"])], journal["probe"]
        else:
            run, capacity_per_s = TimedRun("test", 1, start.adapters, seed=0), 1.0
        tables["runs"].append(timed_runs.refused_run(start, run, capacity_per_s))
    return {"server": server, "out_of_memory": reason, **tables}


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Slurm cancels with SIGTERM. Unwinding stops the server before this process ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
