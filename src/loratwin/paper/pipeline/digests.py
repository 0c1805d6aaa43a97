"""Fingerprints of what Snakemake cannot see: imported code, and folders of data."""

import ast
import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[2]
# Rules name a shipped profile as an input, so shipping a new one must not recalibrate.
_NOT_CODE = ("__pycache__", "profile/shipped")


def code_digest(script: Path, modules: Iterable[str] = (), package: Path = PACKAGE) -> str:
    """Changes with `script`, and with any module of `package` that it imports or `modules` names.

    A module brings the data files of its folder. Each file is read once in a process.
    """
    found: set[Path] = set()
    new = {script, *_module_files(modules, package)}
    while new:
        found |= new
        new = {path for source in new for path in _imports(source, package)} - found
    for folder in {path.parent for path in found - {script}} - {package}:
        found.update(_data_files(folder))
    return hashlib.sha256(b"".join(sorted(map(_file_digest, found)))).hexdigest()[:16]


def source_digest(source: Path) -> str:
    """Changes when a file, or any file under a folder, is added, removed or rewritten."""
    digest = hashlib.sha256()
    for path in [source] if source.is_file() else _visible_files(source):
        status = path.stat()
        digest.update(f"{path.relative_to(source)} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()[:16]


@cache
def _file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.name.encode() + b"\0" + path.read_bytes()).digest()


@cache
def _imports(source: Path, package: Path) -> set[Path]:
    """The files of `package` that `source` imports, also inside its functions."""
    home = source.parent.relative_to(package.parent).parts if package in source.parents else ()
    names: set[str] = set()
    statements: list[ast.AST] = [ast.parse(source.read_bytes())]
    for node in statements:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = home[: len(home) + 1 - node.level] if node.level else ()
            module = ".".join([*start, *filter(None, [node.module])])
            names.update(f"{module}.{alias.name}" for alias in node.names)
        statements += (
            part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.expr)
        )
    return _module_files(names, package)


def _module_files(names: Iterable[str], package: Path) -> set[Path]:
    """Importing a.b.c runs a and a.b too."""
    modules = _modules(package)
    parents = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
    return {modules[name] for name in parents if name in modules}


@cache
def _modules(package: Path) -> dict[str, Path]:
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in package.rglob("*.py")
    }


@cache
def _data_files(folder: Path) -> list[Path]:
    found = []
    for path in () if folder.as_posix().endswith(_NOT_CODE) else folder.iterdir():
        if path.is_dir() and not (path / "__init__.py").exists():
            found += _data_files(path)
        elif path.is_file() and path.suffix != ".py" and not path.name.startswith("."):
            found.append(path)
    return found


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))
