"""How loratwin's numba functions are compiled and cached."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from platformdirs import user_cache_path

Function = TypeVar("Function", bound=Callable[..., Any])
_PACKAGE = Path(__file__).parent
# numba needs these conversions for speed. To mypy, their results are plain integers.
int64, uint32, uint64 = (
    cast(Callable[[Any], int], kind) for kind in (np.int64, np.uint32, np.uint64)
)
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}


def inlined(function: Function) -> Function:
    """A piece of a kernel. It allocates nothing, so reference counting is off."""
    wrappers: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=True, **wrappers, **_OPTIONS)(function))


def pasted(function: Function) -> Function:
    """Like `inlined`, for one that returns records in a tuple, which a compiled call cannot."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def kernel(function: Function) -> Function:
    """An entry point that Python calls, cached on disk."""
    folder, config = _cache_folder(), cast(Any, numba.config)
    users_folder, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        decorate = numba.njit(cache=folder is not None, nogil=True, **_OPTIONS)
        return cast(Function, decorate(function))
    finally:
        config.CACHE_DIR = users_folder


@intrinsic
def _prefetch(typing_context: Any, record: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, i32 = builder.bitcast(arguments[0], ir.IntType(8).as_pointer()), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, i32, i32, i32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, i32(0), i32(3), i32(1)])  # to read, all levels, data

    return numba.void(record), emit


# Starts bringing a record into the CPU's cache, without waiting for it.
prefetch_record = cast(Callable[[Any], None], _prefetch)


def announce_compiling(function: Any) -> None:
    """Say so if the first call of the kernel `function` is going to compile it."""
    if function.signatures:
        return
    folder = function.stats.cache_path
    if not folder or not any(Path(folder).glob(f"*.{function.__name__}-*.nbc")):
        print("Compiling the twin. This takes about 30 s, once.", file=sys.stderr)


@cache
def _cache_folder() -> Path | None:
    """A writable folder named after the sources, since numba misses changes in a callee's file."""
    digest = hashlib.sha256(numba.__version__.encode())
    for pattern in (
        "compiled.py",
        "profile/step_time.py",
        "profile/physics.py",
        "twin/**/*.py",
        "workload/*.py",
    ):
        for source in sorted(_PACKAGE.glob(pattern)):
            digest.update(source.read_bytes())
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    try:
        root = Path(chosen, "loratwin") if chosen else user_cache_path("loratwin")
        folder = root / "kernels" / digest.hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # the latter for a user without a home
        return None
    return folder
