"""The host memory that a server start needs. The node check and Slurm's request both use it."""

import math

from loratwin.measure.live.adapters import AdapterPool
from loratwin.measure.live.plan import Start, plan_starts
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.sizes import GIB, adapter_tensor_bytes, weights_gib

# Low estimates, so that the check refuses no node that would do.
_SERVER_GIB = 2  # the API server, the engine and the load client
_WORKER_GIB = 3  # torch and the CUDA libraries, once for each GPU
# A job is killed at its limit, so it asks for more: torch.compile and the page cache need room.
_REQUEST_FACTOR, _REQUEST_SPARE_GIB = 1.1, 8


def needed_gib(settings: ProfilingSettings, start: Start) -> float:
    # vLLM loads an adapter before it evicts one, so the spare one counts too.
    adapters = AdapterPool(start).registered
    tensors = [size for each in adapters for size in adapter_tensor_bytes(settings, each.rank)]
    if settings.device == "cpu":
        return _SERVER_GIB + weights_gib(settings) + sum(tensors) / GIB
    # Every worker pins whole adapters, and torch rounds each pinned tensor up to a power of two.
    pinned_gib = sum(1 << (size - 1).bit_length() for size in tensors) / GIB
    return _SERVER_GIB + settings.gpus * (_WORKER_GIB + settings.offloaded_gib + pinned_gib)


def requested_gib(settings: ProfilingSettings, start: Start | None = None) -> int:
    """What to ask Slurm for, for one start or else for the whole plan."""
    starts = [start] if start else plan_starts(settings)
    largest_gib = max(needed_gib(settings, each) for each in starts)
    return math.ceil(_REQUEST_FACTOR * largest_gib + _REQUEST_SPARE_GIB)
