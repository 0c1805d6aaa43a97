"""`loratwin init`: a folder in which the pipeline runs."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from loratwin.core.errors import InputError


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="New or empty.")],
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="DIR has an earlier release's copy of the workflow.")
    ] = False,
) -> None:
    """Write a project that runs the pipeline, with its config and the examples."""
    from loratwin.paper.pipeline.project import SET_ASIDE, upgrade_project, write_project

    if upgrade:
        kept, moved = upgrade_project(folder)
        print(f"Upgraded {folder}. It now takes the workflow from the installed loratwin.")
        if kept:
            print("You changed these, so they stay in use:", *kept, sep="\n  ")
        if moved:
            print(f"Carry over your edits to these, now in {SET_ASIDE}/:", *moved, sep="\n  ")
    elif folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(
            f"{folder} already holds something. Give a new or an empty folder, "
            "or --upgrade for an earlier release's project."
        )
    else:
        write_project(folder)
        print(f"Wrote {folder}. Next: cd {shlex.quote(str(folder))} && snakemake --cores all fig7")
