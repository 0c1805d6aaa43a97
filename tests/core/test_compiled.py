import ast
import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from loratwin.cli.precompile import precompile
from loratwin.core import compiled

CORE = Path(compiled.__file__).parent
SOURCES = {path: path.read_text() for path in CORE.parent.rglob("*.py")}
# What numba's manual gives, of the things that loratwin uses.
PUBLIC = {
    "numba.cfunc",
    "numba.from_dtype",
    "numba.NumbaError",
    "numba",
    "numba.njit",
    "numba.types",
    "numba.extending",
}
PUBLIC_OPTIONS = {"cache", "nogil", "error_model", "forceinline", "inline"}


def test_only_public_parts_of_numba_are_used():
    names, options = set(), set()
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)) if "numba" in source else ():
            found = set()
            match node:
                case ast.Import():
                    found = {alias.name for alias in node.names}
                case ast.ImportFrom():
                    found = {f"{node.module}.{alias.name}" for alias in node.names}
                case ast.Attribute(value=ast.Name(id="numba")):
                    found = {f"numba.{node.attr}"}
                case ast.Call() if ast.unparse(node.func).endswith(("njit", "register_jitable")):
                    options |= {keyword.arg for keyword in node.keywords}
            found = {name for name in found if name.split(".")[0] == "numba"}
            assert not found or path.name == "compiled.py"
            names |= found
    assert {".".join(name.split(".")[:2]) for name in names} == PUBLIC
    assert not [name for name in names if "._" in name]
    assert options == PUBLIC_OPTIONS


def test_every_file_with_pieces_for_other_files_is_watched():
    watched = {path for pattern in compiled.SHARED_SOURCES for path in CORE.glob(pattern)}
    pieces = {
        path for path, text in SOURCES.items() if "@inlined" in text and "@kernel" not in text
    }
    assert pieces and pieces <= watched


def test_precompiling_reaches_every_kernel():
    """That none is then compiled again for other types, `conftest.py` checks after each test."""
    for path, source in SOURCES.items():
        if "@kernel" in source:
            import_module(".".join(path.relative_to(CORE.parents[1]).with_suffix("").parts))
    precompile()
    assert len(compiled.KERNELS) == sum(text.count("@kernel") for text in SOURCES.values())
    assert [each for each in compiled.KERNELS if len(each.signatures) != 1] == []


CALLEE = "from loratwin.core.compiled import inlined\n@inlined\ndef value(row): return row[0] + {}"
CALLER = """
from collections import namedtuple
import numpy as np
from loratwin.core.compiled import as_spans, kernel
from loratwin.core.twin.callee import value
Rows = namedtuple("Rows", "first second")
@kernel
def run(rows): return value(as_spans(rows).second[1])
print(run(Rows(np.zeros(1), np.arange(6).reshape(2, 3))))
"""


@pytest.fixture
def twin(tmp_path):
    """The folder of a small twin, in a package of its own."""
    folder = tmp_path / "loratwin" / "core" / "twin"
    folder.mkdir(parents=True)
    (tmp_path / "loratwin" / "__init__.py").touch()
    for name in ("compiled.py", "progress.py"):
        shutil.copy(CORE / name, folder.parent)
    (folder / "callee.py").write_text(CALLEE.format(0))
    (folder / "caller.py").write_text(CALLER)
    return folder


def run(twin):
    """Its result, and whether it said that it compiles."""
    root = twin.parents[2]
    env = os.environ | {"HOME": str(root / "home"), "PYTHONPATH": str(root)}
    env |= {"XDG_CACHE_HOME": str(root / "home"), "NUMBA_CACHE_DIR": ""}
    words = [sys.executable, "-c", "import loratwin.core.twin.caller"]
    done = subprocess.run(words, cwd=root, env=env, capture_output=True, text=True, check=True)
    return int(done.stdout), "Compiling the twin" in done.stderr


def test_read_only_package_compiles_once_and_again_after_a_callee_changes(twin):
    (twin / "__pycache__").touch()  # unlike permissions, a file in its place stops root too
    assert [run(twin), run(twin)] == [(3, True), (3, False)]
    (twin / "callee.py").write_text(CALLEE.format(10))
    assert run(twin) == (13, True)


def test_it_runs_with_nowhere_to_cache(twin):
    (twin / "__pycache__").touch()
    (twin.parents[2] / "home").touch()
    assert run(twin) == (3, True)
