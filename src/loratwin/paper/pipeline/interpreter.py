"""A name for this Python that survives Snakemake, which gives it to the shell without quotes."""

import os
import re

from loratwin.core.errors import InputError


def shell_safe_python(executable: str) -> str:
    """Jobs run in the working folder, so a relative path can leave out the awkward part."""
    for path in (executable, f"./{os.path.relpath(executable)}"):
        if not re.search(r"""[\s'"`$&;|<>()\\*?]""", path):
            return path
    raise InputError(
        f"Snakemake cannot run {executable!r}: the path has a space or a shell character. "
        "Make the environment inside the project, or in a folder with a plain name."
    )
