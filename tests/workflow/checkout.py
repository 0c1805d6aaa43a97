"""A scratch copy of the workflow, so that tests touch neither results/ nor .snakemake/."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
LLAMA = "h100-64gb-llama-3.1-8b"


def default_config():
    return yaml.safe_load((ROOT / "config.yaml").read_text())


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        self.results = folder / "results" / "quick"
        for name in ("Snakefile", "config.yaml"):
            shutil.copy(ROOT / name, folder)
        for name in ("envs", "notebooks", "profiles", "resources", "workflow"):
            shutil.copytree(ROOT / name, folder / name)

    def start(self, *arguments, **environment):
        """Snakemake under the quick config."""
        options = ["--configfile", "workflow/quick.yaml", "--cores", "2"]
        return subprocess.Popen(
            [sys.executable, "-m", "snakemake", *options, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # so that a test can kill a run and nothing else
        )

    def run(self, *arguments, check=True, **environment):
        with self.start(*arguments, **environment) as process:
            output, _ = process.communicate()
        assert (process.returncode == 0) == check, output
        return output

    def planned(self, *arguments, **environment):
        """The rules that a run would execute."""
        output = self.run("--dry-run", *arguments, **environment)
        return set(re.findall(r"^(?:local)?rule (\w+):", output, re.MULTILINE))
