"""The GPUs that this process may use, and locks that keep two servers off one device."""

import fcntl
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pynvml

from loratwin.core.errors import InputError
from loratwin.core.estimate.gpu_memory import GIB
from loratwin.core.progress import note

_RETRY_S = 0.5


class Gpu(NamedTuple):
    name: str
    memory_gib: float
    number: int = 0
    uuid: str = ""


class Claim(NamedTuple):
    """Locked devices. They stay locked while any process holds the descriptors."""

    devices: list[Gpu]
    descriptors: list[int]


def visible_gpus() -> list[Gpu]:
    try:
        return _visible_gpus()
    except InputError:
        return []


def driver() -> tuple[str, tuple[int, int] | None]:
    """The driver's version, and the newest CUDA that it runs: None without a CUDA library."""
    with _nvml():
        version = pynvml.nvmlSystemGetDriverVersion()
        try:
            # This asks libcuda, so NVIDIA's forward compatibility package counts.
            cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
        except pynvml.NVMLError:
            return version, None
    return version, (cuda // 1000, cuda % 1000 // 10)


def compute_capability(gpu: Gpu) -> tuple[int, int]:
    with _nvml():
        handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.number)
        return pynvml.nvmlDeviceGetCudaComputeCapability(handle)


def free_gib(gpu: Gpu) -> float | None:
    with _nvml(), suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.number)
        return pynvml.nvmlDeviceGetMemoryInfo(handle).free / GIB
    return None


@contextmanager
def _nvml() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
        try:
            yield
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise InputError(
            f"NVIDIA's driver does not answer ({error}). Run on a GPU node whose driver works, or "
            "choose the device cpu."
        ) from error


def _visible_gpus() -> list[Gpu]:
    gpus = []
    with _nvml():
        for number in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # another job's GPU, or one that has failed
                gpus.append(_gpu(number))
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if allowed is None else _chosen(gpus, allowed)


def _gpu(number: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(number)
    try:
        memory_gib = pynvml.nvmlDeviceGetMemoryInfo(handle).total / GIB
    except pynvml.NVMLError:  # a GPU that shares the host's memory reports none of its own
        memory_gib = psutil.virtual_memory().total / GIB
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    return Gpu(name, round(memory_gib, 2), number, uuid)


def _chosen(gpus: list[Gpu], allowed: str) -> list[Gpu]:
    chosen = []
    for word in map(str.strip, allowed.split(",")):
        is_uuid = word.startswith("GPU-")
        named = [g for g in gpus if (g.uuid.startswith(word) if is_uuid else word == str(g.number))]
        if len(named) != 1 or named[0] in chosen:
            break  # CUDA, too, stops at the first entry that it cannot use
        chosen.append(named[0])
    return chosen


def usable_devices(gpus: int) -> list[Gpu]:
    """The GPUs like the first, since a testbed has one kind; or the processor, if `gpus` is 0."""
    if gpus == 0:
        return [Gpu(_processor_name(), round(psutil.virtual_memory().total / GIB, 2), uuid="cpu")]
    visible = _visible_gpus()
    alike = [gpu for gpu in visible if gpu.name == visible[0].name]
    if len(alike) < gpus:
        raise InputError(
            f"Profiling needs {gpus} NVIDIA GPU{'s' * (gpus > 1)} and sees {len(alike)}. Run it on "
            "a GPU node, check CUDA_VISIBLE_DEVICES, or choose the device cpu."
        )
    return alike


@contextmanager
def claimed(devices: list[Gpu], count: int) -> Iterator[Claim]:
    """Wait for `count` free devices. All or none are taken, so two jobs cannot deadlock."""
    has_waited = False
    while True:
        with ExitStack() as stack:
            claim = Claim([], [])
            for device in devices:
                descriptor = _open_lock(device)
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                claim.devices.append(device)
                claim.descriptors.append(descriptor)
                if len(claim.devices) == count:
                    yield claim
                    return
        if not has_waited:
            note(f"Waiting for another profiling job to leave the {devices[0].name}.")
        has_waited = True
        time.sleep(_RETRY_S)


@contextmanager
def probed(device: Gpu) -> Iterator[bool]:
    """Whether a job has claimed the device. If none has, none can until the block ends."""
    with os.fdopen(_open_lock(device)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_claimed = False
        except BlockingIOError:
            is_claimed = True
        yield is_claimed


def any_claimed(devices: list[Gpu]) -> bool:
    with ExitStack() as stack:
        return any(stack.enter_context(probed(device)) for device in devices)


def _open_lock(device: Gpu) -> int:
    path = Path(tempfile.gettempdir()) / f"loratwin-{device.uuid}.lock"
    try:
        # Linux refuses O_CREAT on another user's file in a shared folder.
        return os.open(path, os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT, 0o644)
    except OSError as error:
        raise InputError(f"Cannot open the lock {path}: {error.strerror}. Set TMPDIR.") from error


def _processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"CPU ({names[0] if names else platform.machine()})"
