"""The part of the node check for Triton, which compiles C against Python at vLLM's first step."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.measure.live.command import find_vllm, python_beside
from loratwin.measure.live.finding import Finding
from loratwin.measure.live.settings import ProfilingSettings

# Like Triton, this passes over Debian's posix_local scheme.
_PRINT_HEADERS = "import sysconfig; print(sysconfig.get_path('include', 'posix_prefix'))"
_TIMEOUT_S = 120
_INSTALL_GCC = "Install gcc (build-essential on Debian), load its module, or set CC to a compiler."


def check_compiler(settings: ProfilingSettings) -> list[Finding]:
    # The pinned environment links to this Python, so it need not be built yet.
    python, search_path = sys.executable, os.environ.get("PATH", os.defpath)
    if settings.vllm:
        try:
            vllm = find_vllm(settings)
            python, search_path = python_beside(vllm), f"{vllm.parent}{os.pathsep}{search_path}"
        except InputError as error:
            seen, _, mend = str(error).rpartition(". ")
            return [_check_c(search_path), Finding("vLLM", seen, mend)]
    return [_check_c(search_path), _check_headers(python)]


def _check_c(search_path: str) -> Finding:
    """Triton takes $CC, or else gcc, or else clang."""
    chosen = os.environ.get("CC")
    names = ["gcc", "clang"] if chosen is None else [chosen]
    compiler = next(filter(None, (shutil.which(name, path=search_path) for name in names)), None)
    if compiler is None:
        seen = "the PATH has no gcc or clang" if chosen is None else f"CC={chosen} is no program"
        return Finding("C compiler", f"{seen}, and vLLM's LoRA kernels need one", _INSTALL_GCC)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "probe.c"
        source.write_text("#include <stdlib.h>\nint probe(void) { return rand(); }\n")
        try:
            _run(compiler, source, "-shared", "-fPIC", "-o", source.with_suffix(".so"))
        except InputError as error:
            return Finding("C compiler", f"{compiler} builds no library ({error})", _INSTALL_GCC)
    return Finding("C compiler", compiler)


def _check_headers(python: str) -> Finding:
    try:
        header = Path(_run(python, "-c", _PRINT_HEADERS)) / "Python.h"
    except InputError as error:
        return Finding("vLLM", f"{python} does not run ({error})", "Install that vLLM again.")
    if header.is_file():
        return Finding("Python's headers", str(header))
    mend = "Install them (python3-dev on Debian), or use a Python that has them, such as conda's."
    return Finding("Python's headers", f"{header} is missing, and vLLM's kernels need it", mend)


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
