"""The Python that runs a workflow script, and the frame around the script."""

import gc
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from loratwin.core.errors import InputError, explain

_NO_BUGS = (InputError, OSError, MemoryError)


@contextmanager
def logged(log_path: str | Path) -> Iterator[None]:
    """Send output to the job's log. A failure also shows on the terminal; bad input in one line."""
    # What the imports made lives until the end, so collections and the exit need not walk it.
    gc.freeze()
    try:
        with Path(log_path).open("w", encoding="utf-8", buffering=1) as log:
            try:
                with redirect_stdout(log), redirect_stderr(log):
                    yield
            except _NO_BUGS as error:
                print(explain(error), file=log)
                raise
            except Exception:
                traceback.print_exc(file=log)
                raise
    except _NO_BUGS as error:  # on a full disk, the log itself fails too
        sys.exit(explain(error))


def shell_safe_python(executable: str) -> str:
    """A name for this Python that survives Snakemake, which gives it to the shell without quotes.

    Jobs run in the working folder, so a relative path can leave out the awkward part.
    """
    for path in (executable, f"./{os.path.relpath(executable)}"):
        if not re.search(r"""[\s'"`$&;|<>()\\*?]""", path):
            return path
    raise InputError(
        f"Snakemake cannot run {executable!r}: the path has a space or a shell character. "
        "Make the environment inside the project, or in a folder with a plain name."
    )
