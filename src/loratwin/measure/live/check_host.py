"""The part of the node check that needs no GPU: host memory and disk."""

import os
import shutil
from collections import defaultdict
from pathlib import Path

import psutil

from loratwin.core.estimate.memory import GIB
from loratwin.measure.environments import cache_root, install_gib
from loratwin.measure.live.finding import Finding
from loratwin.measure.live.host_memory import (
    cgroup_limit_gib,
    needed_gib,
    requested_gib,
    slurm_limit_gib,
)
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.sizes import adapter_tensor_bytes
from loratwin.measure.live.start_plan import Start

_LOGS_GIB = 0.2


def check_host_memory(settings: ProfilingSettings, starts: list[Start], may_wait: bool) -> Finding:
    """With `may_wait`, another profiling job is running, and the memory in use may be its own."""
    start = max(starts, key=lambda each: needed_gib(settings, each))
    need_gib, ask_gib = needed_gib(settings, start), requested_gib(settings, start)
    memory = psutil.virtual_memory()
    ask_slurm = f"Ask Slurm for --mem={ask_gib}G (mem_mb: {1024 * ask_gib} in a profile)"
    raise_limit = ask_slurm if "SLURM_JOB_ID" in os.environ else f"Raise it to {ask_gib} GiB"
    limits = [
        (memory.total / GIB, "the node has", "Use a node with more"),
        (slurm_limit_gib(), "the Slurm job has", ask_slurm),
        (cgroup_limit_gib(), "the cgroup's limit is", raise_limit),
        (None if may_wait else memory.available / GIB, "other programs leave", "End some of them"),
    ]
    known = [(gib, holder, mend) for gib, holder, mend in limits if gib is not None]
    # The first that is too low, since mending a later one alone would not help.
    limit_gib, holder, mend = next((each for each in known if each[0] < need_gib), min(known))
    seen = f"the start {start.name} needs {need_gib:.1f} GiB, and {holder} {limit_gib:.1f}"
    mend += ", or choose a smaller model, lower ranks or the quick effort."
    return Finding("Host memory", seen, mend if limit_gib < need_gib else None)


def check_disks(settings: ProfilingSettings, work: Path) -> list[Finding]:
    """One finding for each file system, since the install and the results may share one."""
    work_gib = _LOGS_GIB
    if not (work / "adapters").exists():
        work_gib += sum(sum(adapter_tensor_bytes(settings, rank)) for rank in settings.ranks) / GIB
    uses = [(work.absolute(), work_gib, "put the results elsewhere")]
    if settings.vllm is None and (vllm_gib := install_gib(f"server-{settings.device}")):
        uses.append((cache_root(), vllm_gib, "set LORATWIN_CACHE to another folder"))
    findings, disks = [], defaultdict(list)
    for folder, gib, move in uses:
        existing = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
        if existing.is_dir() and os.access(existing, os.W_OK):
            disks[existing.stat().st_dev].append((existing, folder, gib, move))
        else:
            mend = f"Make it one, or {move}."
            findings.append(Finding("Disk", f"{existing} is not a writable folder", mend))
    for sharing in disks.values():
        parents, folders, sizes_gib, moves = zip(*sharing, strict=True)
        need_gib, free_gib = sum(sizes_gib), shutil.disk_usage(parents[0]).free / GIB
        where = " and ".join(map(str, folders))
        seen = f"{need_gib:.1f} GiB will be written to {where}, where {free_gib:.1f} are free"
        mend = f"Free some space, or {moves[-1]}."
        findings.append(Finding("Disk", seen, mend if free_gib < need_gib else None))
    return findings
