"""The part of the node check that asks NVML: the driver, the kind of GPU and its memory."""

import time

from loratwin.measure.environments import PROFILING_VERSION
from loratwin.measure.live.finding import Finding
from loratwin.measure.live.gpus import Gpu, compute_capability, driver, free_gib, probed
from loratwin.measure.live.models import model_config, model_shape
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.sizes import weights_gib

# What the torch in envs/vllm/server-gpu.txt was built for.
PINNED_CUDA, _PINNED_DRIVER, _PINNED_CAPABILITY = 13, 580, (7, 5)
# The next release, 0.20.0, requires torch 2.11 and with it CUDA 13.
_LAST_FOR_CUDA_12 = "0.19.1"
_OWN_VLLM = "--vllm (profiling.vllm in the pipeline)"
# The driver takes a moment to free the memory of a server that has just ended.
_RELEASE_TRIES, _RELEASE_RETRY_S = 10, 0.5


def check_driver(settings: ProfilingSettings) -> Finding:
    version, cuda = driver()
    if cuda is None:
        mend = "Install the driver's libcuda.so.1, or start the container with access to CUDA."
        return Finding("Driver", f"{version} has no CUDA library here", mend)
    seen = f"{version} runs CUDA {cuda[0]}.{cuda[1]}"
    if settings.vllm:
        return Finding("Driver", f"{seen}, which is not compared with your own vLLM's needs")
    if cuda[0] >= PINNED_CUDA:
        return Finding("Driver", seen)
    mend = f"Update it to {_PINNED_DRIVER} or newer"
    if cuda[0] == 12:
        mend += (
            f", or use vLLM {_LAST_FOR_CUDA_12}, the newest release for CUDA 12: run `python3 -m "
            f"venv vllm-cu12 && vllm-cu12/bin/pip install vllm=={_LAST_FOR_CUDA_12}` and give "
            f"vllm-cu12/bin/vllm as {_OWN_VLLM}. loratwin has not profiled that release."
        )
    else:
        mend += ": every vLLM release that loratwin can profile needs CUDA 12 or newer."
    return Finding("Driver", f"{seen}, and vLLM {PROFILING_VERSION} needs CUDA {PINNED_CUDA}", mend)


def check_capability(settings: ProfilingSettings, gpu: Gpu) -> Finding:
    capability = compute_capability(gpu)
    seen = f"{gpu.name} has compute capability {capability[0]}.{capability[1]}"
    if settings.vllm or capability >= _PINNED_CAPABILITY:
        return Finding("GPU", seen)
    least = ".".join(map(str, _PINNED_CAPABILITY))
    mend = f"Use a newer GPU, or give a vLLM that was built for this one as {_OWN_VLLM}."
    return Finding("GPU", f"{seen}, and vLLM {PROFILING_VERSION} needs {least}", mend)


def check_weights(settings: ProfilingSettings, gpu: Gpu) -> Finding:
    name = model_shape(settings.model).name
    is_quantised = "quantization_config" in model_config(settings.model)
    if is_quantised or {"--quantization", "-q"} & settings.flags.keys():
        return Finding("Weights", f"{name} is quantised, so its size is not checked")
    each_gib = max(0, weights_gib(settings) / settings.gpus - settings.offloaded_gib)
    budget_gib = _budget_gib(settings, gpu)
    seen = f"{name} takes {each_gib:.1f} GiB of each GPU, where vLLM may use {budget_gib:.1f}"
    mend = "Choose a smaller model or a larger GPU, or raise vLLM's --tensor-parallel-size."
    return Finding("Weights", seen, mend if each_gib >= budget_gib else None)


def check_free_memory(settings: ProfilingSettings, gpus: list[Gpu]) -> tuple[Finding, list[Gpu]]:
    """Also returns the GPUs to choose from: those with room, and those worth waiting for."""
    budget_gib = _budget_gib(settings, gpus[0])
    for _ in range(_RELEASE_TRIES):
        states = {gpu: _state(gpu, budget_gib) for gpu in gpus}
        usable = [gpu for gpu, (is_usable, _) in states.items() if is_usable]
        seen = ", ".join(text for _, text in states.values())
        seen += f"; vLLM needs {settings.gpus} with {budget_gib:.1f} GiB free"
        if len(usable) >= settings.gpus:
            return Finding("GPU memory", seen), usable
        time.sleep(_RELEASE_RETRY_S)
    mend = (
        "End the processes that nvidia-smi lists, choose other GPUs with CUDA_VISIBLE_DEVICES, or "
        "lower vLLM's --gpu-memory-utilization."
    )
    return Finding("GPU memory", seen, mend), usable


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
