"""A scratch project, so that tests touch neither the checkout's results/ nor its .snakemake/."""

import multiprocessing
import os
import re
import sys
from pathlib import Path

import yaml

from loratwin.paper.pipeline.project import write_project

ROOT = Path(__file__).parents[2]
LLAMA = "h100-64gb-llama-3.1-8b"

# Most of a short run is imports, so runs are forked from one process that has made them.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["snakemake.cli", "snakemake.persistence", "loratwin.paper.pipeline.snapshot", "pytest"]
)


def default_config():
    return yaml.safe_load((ROOT / "config.yaml").read_text())


def _snakemake(folder, words, environment, needs_new_python):
    os.setsid()  # so that a test can kill a run and nothing else
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with Path("output.txt").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if needs_new_python:
        os.execv(sys.executable, [sys.executable, "-m", "snakemake", *words])
    from snakemake.cli import main

    sys.argv = ["snakemake", *words]
    main()


class Project:
    def __init__(self, folder):
        """`folder` becomes a project, unless it is one."""
        self.folder = folder
        self.results = folder / "results" / "quick"
        if not (folder / "Snakefile").exists():
            write_project(folder)

    def start(self, *arguments, quick=True, **environment):
        options = ["--configfile", "workflow/quick.yaml"] if quick else []
        words = [*options, "--cores", "2", *map(str, arguments)]
        given = (self.folder, words, os.environ | environment, "PYTHONPATH" in environment)
        process = _FORKS.Process(target=_snakemake, args=given)
        process.start()
        return process

    @property
    def output(self):
        """Of the latest run."""
        return (self.folder / "output.txt").read_text()

    def run(self, *arguments, check=True, **settings):
        process = self.start(*arguments, **settings)
        process.join()
        assert (process.exitcode == 0) == check, self.output
        return self.output

    def planned(self, *arguments, **settings):
        """The rules that a run would execute."""
        output = self.run("--dry-run", *arguments, **settings)
        return set(re.findall(r"^(?:local)?rule (\w+):", output, re.MULTILINE))

    def add_rule(self, script):
        """The rule `mine`, which runs `script` and is part of the default target."""
        (self.folder / "workflow" / "scripts").mkdir(exist_ok=True)
        (self.folder / "workflow" / "scripts" / "mine.py").write_text(script)
        snakefile = (ROOT / "workflow" / "project.smk").read_text()
        (self.folder / "Snakefile").write_text(snakefile + _OWN_RULE)


_OWN_RULE = """\
        f"{RESULTS}/mine.txt",

rule mine:
    output: touch(f"{RESULTS}/mine.txt")
    params: code=code_of("mine.py")
    script: "workflow/scripts/mine.py"
"""
