"""Turns the official CUDA wheel of vLLM into a server that runs on an x86-64 CPU."""

import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from loratwin.measure.environments.commands import python_path, run
from loratwin.measure.environments.cpu_kernels import ensure_kernels, replace_once

_OLDEST_GCC = 12  # what vLLM asks for
# vLLM picks a library by the processor. The AVX2 build runs on all three kinds.
_LIBRARY_NAMES = ("_C_AVX2", "_C_AVX512", "_C")
# The function's caller passes the block size as KV_CACHE_BLOCK_SIZE alone.
_SLOT_MAPPING_PATCH = {
    "    block_size: int,\n    slot_mapping:": "    slot_mapping:",
    "    BLOCKS_PER_KV_BLOCK: int = 1,\n": "",
    "    if BLOCKS_PER_KV_BLOCK != 1:\n"
    "        assert block_size * BLOCKS_PER_KV_BLOCK == KV_CACHE_BLOCK_SIZE\n": "",
    "        slot_mapping,\n        block_size,\n": "        slot_mapping,\n"
    "        KV_CACHE_BLOCK_SIZE,\n",
}
_CHECK_KERNELS = (
    "import torch, vllm.platforms as p; p.current_platform.import_kernels(); "
    "torch.ops._C.compute_slot_mapping_kernel_impl"
)


def cpu_server_unavailable() -> str | None:
    """Why this machine cannot build and run the CPU server, or None if it can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return f"the CPU server needs x86-64 Linux, and this is {platform.machine()} {sys.platform}"
    if not {"avx2", "f16c"} <= _processor_flags():
        return "the CPU server needs a processor with AVX2 and F16C"
    if _gcc_version() < _OLDEST_GCC:
        return f"the CPU server's kernels need g++ {_OLDEST_GCC} or newer on the PATH"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "the CPU server's kernels need Python's headers (python3-dev on Debian)"
    return None


def adapt_to_cpu(environment: Path, vllm_version: str) -> None:
    package = python_path(environment, "purelib") / "vllm"
    for old, new in _SLOT_MAPPING_PATCH.items():
        replace_once(package / "utils" / "cpu_triton_utils.py", old, new)
    library = ensure_kernels(environment, vllm_version)
    for name in _LIBRARY_NAMES:
        shutil.copyfile(library, package / f"{name}.abi3.so")
    run([environment / "bin" / "python", "-c", _CHECK_KERNELS], {"VLLM_TARGET_DEVICE": "cpu"})


def _processor_flags() -> set[str]:
    try:
        return set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return set()


def _gcc_version() -> int:
    try:
        return int(subprocess.check_output(["g++", "-dumpversion"], text=True).split(".")[0])
    except (OSError, ValueError, subprocess.CalledProcessError):
        return 0
