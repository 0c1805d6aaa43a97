"""Runs a build's commands: silent when they work, and with the end of their output when not."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from loratwin.core.errors import InputError

_SHOWN_LINES = 25
# The caller's packages must not leak in, and imports take five times as long without bytecode.
_DROPPED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "VLLM_TARGET_DEVICE")
_NO_REPORTING = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


def run(
    command: Sequence[str | Path],
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> str:
    """Returns what the command printed on standard output."""
    inherited = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    done = subprocess.run(
        command,
        cwd=folder,
        env=inherited | _NO_REPORTING | dict(variables or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        ending = "\n".join((done.stdout + done.stderr).splitlines()[-_SHOWN_LINES:])
        raise InputError(
            f"{ending}\n`{shlex.join(map(str, command))}` failed as above, with status "
            f"{done.returncode}. Mend that and run again. On a node without internet, build the "
            "environment elsewhere first (see docs/vllm.md)."
        )
    return done.stdout


def pip(environment: Path, *arguments: str | Path, **variables: str) -> None:
    python = environment / "bin" / "python"
    run([python, "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments], variables)


def scheduler_python(environment: Path) -> list[str | Path]:
    """The start of a command that runs a script in a scheduler environment."""
    return [environment / "bin" / "python", "-P", Path(__file__).with_name("without_gpu.py")]


def python_path(environment: Path, name: str) -> Path:
    """One of the environment's `sysconfig` paths."""
    code = f"import sysconfig; print(sysconfig.get_path({name!r}))"
    return Path(run([environment / "bin" / "python", "-c", code]).strip())
