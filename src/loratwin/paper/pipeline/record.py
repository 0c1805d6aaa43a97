"""What a run was given and what it ran on."""

import json
import platform
import subprocess
import sys
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path

from loratwin import __version__
from loratwin.core.errors import InputError, explain
from loratwin.core.storage.files import write_text
from loratwin.paper.pipeline.config import Config


def write_record(config: Config, checkout: Path) -> None:
    """Write run.json, and add it to runs.jsonl: the results may come from several runs."""
    packages = {package.name.lower(): package.version for package in distributions()}
    record = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "arguments": sys.argv[1:],
        "seeds": {"requests": config.seed, "models": config.seed},
        "config": config.model_dump(mode="json"),
        "versions": {
            "loratwin": __version__,
            "commit": _commit(checkout),
            "python": platform.python_version(),
            "platform": platform.platform(),
            "packages": dict(sorted(packages.items())),
        },
    }
    try:
        write_text(config.results / "run.json", json.dumps(record, indent=2) + "\n")
        with (config.results / "runs.jsonl").open("a", encoding="utf-8") as history:
            print(json.dumps(record), file=history)
    except (InputError, OSError) as error:
        sys.exit(explain(error))


def _commit(checkout: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        found = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return found.stdout.strip()
