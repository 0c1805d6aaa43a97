"""A stand-in for `pynvml`. `FAKE_NVML` holds the driver and the GPUs as JSON."""

import json
import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _node():
    return json.loads(os.environ["FAKE_NVML"])


def _answer(record, key):
    if record[key] is None:
        raise NVMLError("Not Supported")
    return record[key]


def nvmlInit():
    _answer(_node(), "driver")


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return _node()["driver"]


def nvmlSystemGetCudaDriverVersion_v2():
    return _answer(_node(), "cuda")


def nvmlDeviceGetCount():
    return len(_node()["gpus"])


def nvmlDeviceGetHandleByIndex(number):
    return _answer(_node()["gpus"], number)


def nvmlDeviceGetName(gpu):
    return gpu["name"]


def nvmlDeviceGetUUID(gpu):
    return gpu["uuid"]


def nvmlDeviceGetCudaComputeCapability(gpu):
    return tuple(gpu["capability"])


def nvmlDeviceGetMemoryInfo(gpu):
    total_mib = _answer(gpu, "memory_mib")
    return SimpleNamespace(total=total_mib * 2**20, free=(total_mib - gpu["used_mib"]) * 2**20)
