"""The package as it was at another commit, to be timed in turns with this one."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def environment_at(commit: str) -> dict[str, str]:
    """For a process that imports that package. It is kept in `.venv/`, so it compiles once."""
    git = ["git", "-C", CHECKOUT]
    found = subprocess.run([*git, "rev-parse", "--verify", "-q", commit], capture_output=True)
    if found.returncode:
        sys.exit(f"Cannot read the commit {commit!r}. Give one of this repository.")
    folder = CHECKOUT / ".venv" / "commits" / found.stdout.decode().strip()
    if not folder.exists():
        archive = subprocess.check_output([*git, "archive", commit, "src"])
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return os.environ | {"PYTHONPATH": str(folder / "src")}
