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
    """Changes with any module of `package` that `script` imports or `modules` names."""
    digest = hashlib.sha256()
    for path in imported_files(script, modules, package):
        digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def imported_files(
    script: Path, modules: Iterable[str] = (), package: Path = PACKAGE
) -> list[Path]:
    """The modules that `script` reaches, and the data files of their subpackages."""
    found = set(_module_files(modules, package))
    pending = [script, *found]
    while pending:
        source = pending.pop()
        names = _imported_names(source.read_bytes(), _package_of(source, package))
        new = set(_module_files(names, package)) - found
        found |= new
        pending += new
    for folder in {path.parent for path in found} - {package}:
        found.update(_data_files(folder))
    return sorted(found)


def source_digest(source: Path) -> str:
    """Changes when a file, or any file under a folder, is added, removed or rewritten."""
    digest = hashlib.sha256()
    for path in [source] if source.is_file() else _visible_files(source):
        status = path.stat()
        digest.update(f"{path.relative_to(source)} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()[:16]


def _package_of(source: Path, package: Path) -> tuple[str, ...]:
    return source.parent.relative_to(package.parent).parts if package in source.parents else ()


@cache
def _imported_names(code: bytes, home: tuple[str, ...]) -> frozenset[str]:
    names: set[str] = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = home[: len(home) + 1 - node.level] if node.level else ()
            module = ".".join([*start, *filter(None, [node.module])])
            names.update(f"{module}.{alias.name}" for alias in node.names)
    return frozenset(names)


def _module_files(names: Iterable[str], package: Path) -> Iterator[Path]:
    """Importing a.b.c runs a and a.b too."""
    for parts in (name.split(".") for name in names):
        for depth in range(1, len(parts) + 1) if parts[0] == package.name else ():
            stem = package.joinpath(*parts[1:depth])
            yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))


def _data_files(folder: Path) -> Iterator[Path]:
    if folder.as_posix().endswith(_NOT_CODE):
        return
    for path in folder.iterdir():
        if path.is_dir() and not (path / "__init__.py").exists():
            yield from _data_files(path)
        elif path.is_file() and path.suffix != ".py" and not path.name.startswith("."):
            yield path


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))
