"""The requests that one GPU of a plan should get, kept beside the plan for `loratwin replay`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.storage.files import atomic_path
from loratwin.core.traces.log import TrafficLog
from loratwin.core.twin import Outcome, simulate
from loratwin.core.workload import BASE_MODEL, Replay, Requests
from loratwin.core.workload.prefixes import NO_STRANDS, STRAND, compacted
from loratwin.core.workload.requests import Prefixes
from loratwin.plan.demand import Demand
from loratwin.plan.earlier import groups_of
from loratwin.plan.stored import GpuPlan, Plan

REQUESTS_SCHEMA = pa.schema(
    {"gpu": pa.int32(), "arrival_s": pa.float64()} | dict.fromkeys(Requests._fields[1:], pa.int32())
)
_PREFIX_COLUMNS = ("strand", "shared_tokens")  # each GPU's strands are in the file's metadata


def save_requests(plan: Plan, profile: Profile, log: TrafficLog, path: Path) -> None:
    """Each GPU's busiest stretch, in which `adapter` indexes its own adapters.

    A pool's replicas get equal random shares, which is harder on them than its router is.
    """
    demand = Demand(log, profile, plan.stretch.length_s)
    groups = groups_of(plan.gpus, demand)
    numbers = {name: number for number, name in enumerate(demand.log.names)}
    schema = pa.schema([*REQUESTS_SCHEMA, *(pa.field(n, pa.int32()) for n in _PREFIX_COLUMNS)])
    with atomic_path(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for number, (gpu, group) in enumerate(zip(plan.gpus, groups, strict=True)):
            start_s = gpu.stretch.start_s
            requests = demand.requests(group, start_s, start_s + gpu.stretch.length_s, plan.scale)
            own = np.full(len(numbers) + 1, BASE_MODEL, np.int32)
            own[[numbers[name] for name in gpu.adapters]] = range(len(gpu.adapters))
            requests = requests._replace(
                arrival_s=requests.arrival_s - start_s, adapter=own[requests.adapter]
            )
            zeros = np.zeros(len(requests.adapter), np.int32)
            *shared, strands = compacted(requests.prefixes or Prefixes(zeros, zeros, NO_STRANDS))
            writer.write_table(pa.table([zeros + number, *requests, *shared], schema=schema))
            writer.add_key_value_metadata({f"strands {number}": json.dumps(strands.tolist())})


def load_requests(plan: Plan, path: Path, number: int, duration_s: float | None) -> Replay:
    """Those that arrive in the first `duration_s` of the stretch."""
    if not 0 <= number < len(plan.gpus):
        raise InputError(f"--gpu is {number}, but the plan has {len(plan.gpus)}, numbered from 0.")
    try:
        table = pd.read_parquet(path)
        strands = (pq.read_metadata(path).metadata or {}).get(f"strands {number}".encode(), "[]")
        strands = np.array(list(map(tuple, json.loads(strands))), STRAND)
        table = table[["gpu", *Requests._fields, *_PREFIX_COLUMNS * (len(strands) > 1)]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Run loratwin plan again.") from error
    table = table[(table.gpu == number) & (table.arrival_s < (duration_s or np.inf))]
    if table.empty:
        raise InputError(f"GPU {number} gets no request in that time. Raise --duration.")
    by_name = {adapter.name: adapter for adapter in plan.adapters}
    adapters = [by_name[name] for name in plan.gpus[number].adapters]
    requests = Requests._make(table[name].to_numpy() for name in Requests._fields)
    if len(strands) > 1:
        strand, shared_tokens = (table[name].to_numpy(np.int32) for name in _PREFIX_COLUMNS)
        parents = strands["parent"][1:]
        is_tree = ((parents >= 0) & (parents <= np.arange(len(parents)))).all()
        if not (is_tree and 0 <= strand.min() <= strand.max() < len(strands)):
            raise InputError(f"{path} has damaged prefixes. Run loratwin plan again.")
        requests = requests.with_prefixes(Prefixes(strand, shared_tokens, strands))
    gains = [each.tokens_per_step or np.nan for each in adapters]
    ranks, priorities = ([getattr(each, key) for each in adapters] for key in ("rank", "priority"))
    own = priorities if plan.gpus[number].by_priority else None
    return Replay.of(requests, ranks, tokens_per_step=gains, priorities=own)


def predict(gpu: GpuPlan, profile: Profile, replay: Replay, slots: int | None) -> Outcome:
    slots = gpu.max_loras if slots is None else slots
    config = replace(gpu.config, slots=slots, cpu_slots=max(slots, gpu.max_cpu_loras) or None)
    return simulate(profile, replay, config)
