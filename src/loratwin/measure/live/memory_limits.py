"""The limits that Slurm and control groups put on this process's host memory."""

import os
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
    return min((int(limit) / 2**30 for limit in limits if limit.isdecimal()), default=None)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # a container shows only some of the groups
        return ""
