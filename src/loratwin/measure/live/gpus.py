"""The GPUs that this process may use, and locks that keep two servers off one device."""

import fcntl
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from loratwin.errors import InputError
from loratwin.progress import note

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"]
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
        listing = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = []
    for line in listing.stdout.splitlines():
        fields = [field.strip() for field in line.split(",", 3)]
        if len(fields) == 4 and fields[0].isdecimal():
            number, uuid, memory_mib, name = fields
            # A GPU that shares the host's memory reports none of its own.
            memory_gib = int(memory_mib) / 1024 if memory_mib.isdecimal() else _host_memory_gib()
            gpus.append(Gpu(name, round(memory_gib, 2), int(number), uuid))
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if allowed is None else _chosen(gpus, allowed)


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
        return [Gpu(_processor_name(), round(_host_memory_gib(), 2), uuid="cpu")]
    visible = visible_gpus()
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


def _open_lock(device: Gpu) -> int:
    path = Path(tempfile.gettempdir()) / f"loratwin-{device.uuid}.lock"
    try:
        # Linux refuses O_CREAT on another user's file in a shared folder.
        return os.open(path, os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT, 0o644)
    except OSError as error:
        raise InputError(f"Cannot open the lock {path}: {error.strerror}. Set TMPDIR.") from error


def _host_memory_gib() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30


def _processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"CPU ({names[0] if names else platform.machine()})"
