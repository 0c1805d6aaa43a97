"""Whether this node can run the plan, asked before vLLM is installed. See docs/gpu-node.md."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil

from loratwin.core.errors import InputError
from loratwin.core.estimate.gpu_memory import GIB
from loratwin.measure.environments import PROFILING_VERSION, cache_root, install_gib
from loratwin.measure.live.gpus import (
    Gpu,
    any_claimed,
    compute_capability,
    driver,
    free_gib,
    probed,
    usable_devices,
)
from loratwin.measure.live.host_memory import (
    cgroup_limit_gib,
    needed_gib,
    requested_gib,
    slurm_limit_gib,
)
from loratwin.measure.live.launch import find_vllm, python_beside
from loratwin.measure.live.models import (
    adapter_tensor_bytes,
    model_config,
    model_shape,
    weights_gib,
)
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.start_plan import Start, plan_starts

# What the torch in envs/vllm/server-gpu.txt was built for.
PINNED_CUDA, _PINNED_DRIVER, _PINNED_CAPABILITY = 13, 580, (7, 5)
# The next release, 0.20.0, requires torch 2.11 and with it CUDA 13.
_LAST_FOR_CUDA_12 = "0.19.1"
_OWN_VLLM = "--vllm (profiling.vllm in the pipeline)"
# The driver takes a moment to free the memory of a server that has just ended.
_RELEASE_TRIES, _RELEASE_RETRY_S = 10, 0.5
_LOGS_GIB = 0.2
# Like Triton, this passes over Debian's posix_local scheme.
_PRINT_HEADERS = "import sysconfig; print(sysconfig.get_path('include', 'posix_prefix'))"
_TIMEOUT_S = 120
_INSTALL_GCC = "Install gcc (build-essential on Debian), load its module, or set CC to a compiler."


class Check(NamedTuple):
    topic: str
    seen: str
    mend: str | None = None  # only a failure has one

    @classmethod
    def failed_with(cls, topic: str, error: InputError) -> "Check":
        seen, _, mend = str(error).rpartition(". ")
        return cls(topic, seen, mend)

    def __str__(self) -> str:
        return f"{self.topic}: {self.seen}." + (f" {self.mend}" if self.mend else "")


def check_node(settings: ProfilingSettings, starts: list[Start], work: Path) -> list[Gpu]:
    """The devices that `starts` may use. Raises an error with a line for each failed check."""
    checks, devices = _inspect(settings, starts, work)
    _require_passed(checks)
    return devices


def report_node(settings: ProfilingSettings, work: Path) -> None:
    """Check the node for the whole plan, and also print the checks that it passes."""
    checks, _ = _inspect(settings, plan_starts(settings), work)
    print(*(check for check in checks if not check.mend), sep="\n", flush=True)
    _require_passed(checks)
    print("This node passes every check.")


def _require_passed(checks: list[Check]) -> None:
    failures = [str(check) for check in checks if check.mend]
    if len(failures) > 1:
        failures.insert(0, f"This node fails {len(failures)} of the checks for profiling.")
    if failures:
        raise InputError("\n  ".join(failures))


def _inspect(
    settings: ProfilingSettings, starts: list[Start], work: Path
) -> tuple[list[Check], list[Gpu]]:
    model_shape(settings.model)  # a wrong model is no fault of the node
    try:
        checks, devices = _inspect_devices(settings)
    except InputError as error:
        checks, devices = [Check.failed_with("GPU", error)], []
    checks.append(_check_host_memory(settings, starts, may_wait=any_claimed(devices)))
    checks += _check_disks(settings, work)
    if settings.gpus:  # the CPU server has no Triton, and its build checks for g++
        checks += _check_compiler(settings)
    return checks, devices


def _inspect_devices(settings: ProfilingSettings) -> tuple[list[Check], list[Gpu]]:
    devices = usable_devices(settings.gpus)
    if not settings.gpus:
        return [], devices
    free_memory, usable = _check_free_memory(settings, devices)
    checks = [
        _check_driver(settings),
        _check_capability(settings, devices[0]),
        _check_weights(settings, devices[0]),
        free_memory,
    ]
    return checks, usable


def _check_driver(settings: ProfilingSettings) -> Check:
    version, cuda = driver()
    if cuda is None:
        mend = "Install the driver's libcuda.so.1, or start the container with access to CUDA."
        return Check("Driver", f"{version} has no CUDA library here", mend)
    seen = f"{version} runs CUDA {cuda[0]}.{cuda[1]}"
    if settings.vllm:
        return Check("Driver", f"{seen}, which is not compared with your own vLLM's needs")
    if cuda[0] >= PINNED_CUDA:
        return Check("Driver", seen)
    mend = f"Update it to {_PINNED_DRIVER} or newer"
    if cuda[0] == 12:
        mend += (
            f", or use vLLM {_LAST_FOR_CUDA_12}, the newest release for CUDA 12: run `python3 -m "
            f"venv vllm-cu12 && vllm-cu12/bin/pip install vllm=={_LAST_FOR_CUDA_12}` and give "
            f"vllm-cu12/bin/vllm as {_OWN_VLLM}. loratwin has not profiled that release."
        )
    else:
        mend += ": every vLLM release that loratwin can profile needs CUDA 12 or newer."
    return Check("Driver", f"{seen}, and vLLM {PROFILING_VERSION} needs CUDA {PINNED_CUDA}", mend)


def _check_capability(settings: ProfilingSettings, gpu: Gpu) -> Check:
    capability = compute_capability(gpu)
    seen = f"{gpu.name} has compute capability {capability[0]}.{capability[1]}"
    if settings.vllm or capability >= _PINNED_CAPABILITY:
        return Check("GPU", seen)
    least = ".".join(map(str, _PINNED_CAPABILITY))
    mend = f"Use a newer GPU, or give a vLLM that was built for this one as {_OWN_VLLM}."
    return Check("GPU", f"{seen}, and vLLM {PROFILING_VERSION} needs {least}", mend)


def _check_weights(settings: ProfilingSettings, gpu: Gpu) -> Check:
    name = model_shape(settings.model).name
    is_quantised = "quantization_config" in model_config(settings.model)
    if is_quantised or {"--quantization", "-q"} & settings.flags.keys():
        return Check("Weights", f"{name} is quantised, so its size is not checked")
    each_gib = max(0, weights_gib(settings) / settings.gpus - settings.offloaded_gib)
    budget_gib = _budget_gib(settings, gpu)
    seen = f"{name} takes {each_gib:.1f} GiB of each GPU, where vLLM may use {budget_gib:.1f}"
    mend = "Choose a smaller model or a larger GPU, or raise vLLM's --tensor-parallel-size."
    return Check("Weights", seen, mend if each_gib >= budget_gib else None)


def _check_free_memory(settings: ProfilingSettings, gpus: list[Gpu]) -> tuple[Check, list[Gpu]]:
    """Also returns the GPUs to choose from: those with room, and those worth waiting for."""
    budget_gib = _budget_gib(settings, gpus[0])
    for _ in range(_RELEASE_TRIES):
        states = {gpu: _state(gpu, budget_gib) for gpu in gpus}
        usable = [gpu for gpu, (is_usable, _) in states.items() if is_usable]
        seen = ", ".join(text for _, text in states.values())
        seen += f"; vLLM needs {settings.gpus} with {budget_gib:.1f} GiB free"
        if len(usable) >= settings.gpus:
            return Check("GPU memory", seen), usable
        time.sleep(_RELEASE_RETRY_S)
    mend = (
        "End the processes that nvidia-smi lists, choose other GPUs with CUDA_VISIBLE_DEVICES, or "
        "lower vLLM's --gpu-memory-utilization."
    )
    return Check("GPU memory", seen, mend), usable


def _state(gpu: Gpu, budget_gib: float) -> tuple[bool, str]:
    with probed(gpu) as is_claimed:
        if is_claimed:
            return True, f"GPU {gpu.number} is held by another profiling job, which is waited for"
        free = free_gib(gpu)
    if free is None:
        return True, f"GPU {gpu.number} does not report its free memory"
    return free >= budget_gib, f"GPU {gpu.number} has {free:.1f} GiB free"


def _budget_gib(settings: ProfilingSettings, gpu: Gpu) -> float:
    """vLLM refuses to start with less than this free. Older releases default to the lower share."""
    return gpu.memory_gib * (settings.memory_utilisation or (0.9 if settings.vllm else 0.92))


def _check_host_memory(settings: ProfilingSettings, starts: list[Start], may_wait: bool) -> Check:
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
    return Check("Host memory", seen, mend if limit_gib < need_gib else None)


def _check_disks(settings: ProfilingSettings, work: Path) -> list[Check]:
    """One check for each file system, since the install and the results may share one."""
    work_gib = _LOGS_GIB
    if not (work / "adapters").exists():
        work_gib += sum(sum(adapter_tensor_bytes(settings, rank)) for rank in settings.ranks) / GIB
    uses = [(work.absolute(), work_gib, "put the results elsewhere")]
    if settings.vllm is None and (vllm_gib := install_gib(f"server-{settings.device}")):
        uses.append((cache_root(), vllm_gib, "set LORATWIN_CACHE to another folder"))
    checks, disks = [], defaultdict(list)
    for folder, gib, move in uses:
        existing = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
        if existing.is_dir() and os.access(existing, os.W_OK):
            disks[existing.stat().st_dev].append((existing, folder, gib, move))
        else:
            mend = f"Make it one, or {move}."
            checks.append(Check("Disk", f"{existing} is not a writable folder", mend))
    for sharing in disks.values():
        parents, folders, sizes_gib, moves = zip(*sharing, strict=True)
        need_gib, free_gib = sum(sizes_gib), shutil.disk_usage(parents[0]).free / GIB
        where = " and ".join(map(str, folders))
        seen = f"{need_gib:.1f} GiB will be written to {where}, where {free_gib:.1f} are free"
        mend = f"Free some space, or {moves[-1]}."
        checks.append(Check("Disk", seen, mend if free_gib < need_gib else None))
    return checks


def _check_compiler(settings: ProfilingSettings) -> list[Check]:
    """Triton compiles C against Python at vLLM's first step."""
    # The pinned environment links to this Python, so it need not be built yet.
    python, search_path = sys.executable, os.environ.get("PATH", os.defpath)
    if settings.vllm:
        try:
            vllm = find_vllm(settings)
            python, search_path = python_beside(vllm), f"{vllm.parent}{os.pathsep}{search_path}"
        except InputError as error:
            return [_check_c(search_path), Check.failed_with("vLLM", error)]
    return [_check_c(search_path), _check_headers(python)]


def _check_c(search_path: str) -> Check:
    """Triton takes $CC, or else gcc, or else clang."""
    chosen = os.environ.get("CC")
    names = ["gcc", "clang"] if chosen is None else [chosen]
    compiler = next(filter(None, (shutil.which(name, path=search_path) for name in names)), None)
    if compiler is None:
        seen = "the PATH has no gcc or clang" if chosen is None else f"CC={chosen} is no program"
        return Check("C compiler", f"{seen}, and vLLM's LoRA kernels need one", _INSTALL_GCC)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "probe.c"
        source.write_text("#include <stdlib.h>\nint probe(void) { return rand(); }\n")
        try:
            _run(compiler, source, "-shared", "-fPIC", "-o", source.with_suffix(".so"))
        except InputError as error:
            return Check("C compiler", f"{compiler} builds no library ({error})", _INSTALL_GCC)
    return Check("C compiler", compiler)


def _check_headers(python: str) -> Check:
    try:
        header = Path(_run(python, "-c", _PRINT_HEADERS)) / "Python.h"
    except InputError as error:
        return Check("vLLM", f"{python} does not run ({error})", "Install that vLLM again.")
    if header.is_file():
        return Check("Python's headers", str(header))
    mend = "Install them (python3-dev on Debian), or use a Python that has them, such as conda's."
    return Check("Python's headers", f"{header} is missing, and vLLM's kernels need it", mend)


def _run(*command: str | Path) -> str:
    """What the command printed. A failure raises the first line of its complaint."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(str(error)) from error
    if done.returncode:
        raise InputError(done.stderr.strip().partition("\n")[0] or f"status {done.returncode}")
    return done.stdout.strip()
