"""Turns the official CUDA wheel of vLLM into a server that runs on an x86-64 CPU.

Its AVX2 kernels are compiled from the source distribution. vLLM's own CMake build clones oneDNN
from GitHub and needs libnuma, and the server runs without either.
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import psutil

from loratwin.core.errors import InputError
from loratwin.core.progress import note, progress
from loratwin.measure.environments.cache import cached_folder
from loratwin.measure.environments.commands import pip, python_path, run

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
_SDIST_SHA256 = "d2c957d5eee3d0985012151315ddc62cbe0cd368fc96a5fc3510438d9dddf2ad"
_LIBRARY = "_C_AVX2.abi3.so"
_COMPILER_BYTES = 2 * 2**30
# VLLM_EXT_SRC_AVX2 of cmake/cpu_extension.cmake, less dnnl_kernels.
_SOURCES = (
    "cpu_attn",
    "torch_bindings",
    "sgl-kernels/fla",
    "cpu_fused_moe",
    "utils",
    "spec_decode_utils",
    "cpu_isa",
    "mamba_cpu",
    "sampling_kernels",
    "activation",
    "layernorm",
    "mla_decode",
    "pos_encoding",
    "dynamic_4bit_int_moe_cpu",
)
_FLAGS = (
    *("-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-DNDEBUG"),
    *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED"),
    *("-DTORCH_EXTENSION_NAME=_C_AVX2", "-DPy_LIMITED_API=3"),
)
_ONEDNN_BINDINGS = "  // Helper function to release oneDNN handlers\n"
_ONEDNN_CONDITION_END = "defined(__riscv_v) || defined(__s390x__)\n"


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


def ensure_kernels(environment: Path, vllm_version: str) -> Path:
    """The library. It is cached by itself, so that a change of other pins does not recompile it."""
    torch = next(python_path(environment, "purelib").glob("torch-*.dist-info")).name
    key = repr((_SDIST_SHA256, _SOURCES, _FLAGS, torch, sys.version_info[:2]))

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = _fetch_source(environment, vllm_version, Path(scratch))
            _compile(environment, source, folder / _LIBRARY)

    return cached_folder("cpu-kernels", key, fill) / _LIBRARY


def replace_once(path: Path, old: str, new: str) -> None:
    text = path.read_text(encoding="utf-8")
    if text.count(old) != 1:
        raise InputError(f"{path} is not the file that the CPU recipe patches. Restore the pins.")
    path.unlink()  # uv's files are hard links into its cache and into other environments
    path.write_text(text.replace(old, new), encoding="utf-8")


def _fetch_source(environment: Path, vllm_version: str, scratch: Path) -> Path:
    note("server-cpu: downloading vLLM's source")
    listing = scratch / "source.txt"
    listing.write_text(f"vllm=={vllm_version} --hash=sha256:{_SDIST_SHA256}\n")
    # pip runs setup.py to check the version. Isolated, that would download a CUDA torch.
    pip(
        environment,
        *("download", "--no-deps", "--no-build-isolation", "--no-binary", "vllm"),
        *("--requirement", listing, "--dest", scratch),
        VLLM_TARGET_DEVICE="empty",
        VLLM_VERSION_OVERRIDE=vllm_version,
    )
    name = f"vllm-{vllm_version}"
    run(["tar", "-xzf", f"{name}.tar.gz", f"{name}/csrc"], folder=scratch)
    return scratch / name / "csrc"


def _compile(environment: Path, source: Path, library: Path) -> None:
    note("server-cpu: compiling vLLM's CPU kernels, which takes about 7 CPU minutes")
    kernels = source / "cpu"
    condition = _ONEDNN_CONDITION_END + _ONEDNN_BINDINGS
    switched_off = f"{_ONEDNN_CONDITION_END}#endif\n#if 0\n"
    replace_once(kernels / "torch_bindings.cpp", condition, switched_off)
    run([environment / "bin" / "python", "generate_cpu_attn_dispatch.py"], folder=kernels)

    torch = python_path(environment, "purelib") / "torch"
    headers = (source, torch / "include", torch / "include/torch/csrc/api/include")
    includes = [f"-I{path}" for path in (*headers, python_path(environment, "include"))]

    def compile_one(name: str) -> Path:
        compiled = kernels / f"{name}.o"
        run(["g++", *_FLAGS, *includes, "-c", kernels / f"{name}.cpp", "-o", compiled])
        return compiled

    pool = ThreadPoolExecutor(_compilers())
    try:
        jobs = [pool.submit(compile_one, name) for name in _SOURCES]
        for job in progress(as_completed(jobs), "CPU kernels", len(jobs)):
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)  # after a failure or Ctrl-C, start no more compilers
    objects = [job.result() for job in jobs]
    libraries = (f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10")
    run(["g++", "-shared", "-fopenmp", *objects, *libraries, "-o", library])


def _compilers() -> int:
    fit_in_memory = psutil.virtual_memory().available // _COMPILER_BYTES
    return max(1, min(len(os.sched_getaffinity(0)), fit_in_memory))
