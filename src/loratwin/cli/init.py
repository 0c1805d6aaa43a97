"""`loratwin init`: a folder in which the pipeline runs."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from loratwin.core.errors import InputError

_PARTS = (
    "Snakefile config.yaml envs examples notebooks profiles resources results/expected workflow"
)
_PACKAGE = Path(__file__).parents[1]


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="New or empty.")]) -> None:
    """Write a project with the pipeline, its config and the examples."""
    from loratwin.core.storage.files import atomic_path

    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Give a new or an empty folder.")
    # A wheel carries the project inside the package; a checkout is the project.
    template = _PACKAGE / "template" if (_PACKAGE / "template").is_dir() else _PACKAGE.parents[1]
    for part in (template / name for name in _PARTS.split()):
        for source in [part] if part.is_file() else sorted(part.rglob("*")):
            if source.is_file() and "__pycache__" not in source.parts:
                # Without its permissions, which may be those of a read-only install.
                with atomic_path(folder / source.relative_to(template)) as scratch:
                    shutil.copyfile(source, scratch)
    print(f"Wrote {folder}. Next: cd {shlex.quote(str(folder))} && snakemake --cores all fig7")
