"""The host memory that a server start needs, and the limits that Slurm and cgroups put on it."""

import math
import os
from collections import Counter
from pathlib import Path

from loratwin.core.estimate.gpu_memory import GIB
from loratwin.measure.live.models import adapter_tensor_bytes, weights_gib
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.start_plan import AdapterPool, Start, plan_starts

# Low estimates, so that the check refuses no node that would do.
_SERVER_GIB = 2  # the API server, the engine and the load client
_WORKER_GIB = 3  # torch and the CUDA libraries, once for each GPU
# A job is killed at its limit, so it asks for more: torch.compile and the page cache need room.
_REQUEST_FACTOR, _REQUEST_SPARE_GIB = 1.1, 8
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def needed_gib(settings: ProfilingSettings, start: Start) -> float:
    # vLLM loads an adapter before it evicts one, so the spare one counts too.
    copies = Counter(adapter.rank for adapter in AdapterPool(start).registered)
    tensors = [(size, n) for r, n in copies.items() for size in adapter_tensor_bytes(settings, r)]
    if settings.device == "cpu":
        return _SERVER_GIB + weights_gib(settings) + sum(size * n for size, n in tensors) / GIB
    # Every worker pins whole adapters, and torch rounds each pinned tensor up to a power of two.
    pinned_gib = sum(n << (size - 1).bit_length() for size, n in tensors) / GIB
    return _SERVER_GIB + settings.gpus * (_WORKER_GIB + settings.offloaded_gib + pinned_gib)


def requested_gib(settings: ProfilingSettings, start: Start | None = None) -> int:
    """What to ask Slurm for, for one start or else for the whole plan."""
    starts = [start] if start else plan_starts(settings)
    largest_gib = max(needed_gib(settings, each) for each in starts)
    return math.ceil(_REQUEST_FACTOR * largest_gib + _REQUEST_SPARE_GIB)


def slurm_limit_gib() -> float | None:
    """What the job asked for on this node. None outside a job, and for `--mem=0`, which is all."""
    limit_mib = (
        _number("SLURM_MEM_PER_NODE")
        or _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
        or _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE")
    )
    return limit_mib / 1024 or None


def cgroup_limit_gib() -> float | None:
    """The lowest limit of this process's group and of those above it, in cgroup v1 or v2."""
    limits = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        limits += [_read(_CGROUPS / controllers / each / name) for each in (group, *group.parents)]
    return min((int(limit) / GIB for limit in limits if limit.isdecimal()), default=None)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # a container shows only some of the groups
        return ""
