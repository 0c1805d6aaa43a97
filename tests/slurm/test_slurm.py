"""The quick config through a real one-node Slurm, with the fake vLLM on a made-up GPU."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from workflow.checkout import LLAMA, Checkout
from workflow.fake_gpu import STARTS, fake_gpu_node

pytestmark = pytest.mark.slurm

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "ip")
# This Slurm has no accounting, and its jobs are short.
_THROUGH_SLURM = (
    ".venv/bin/snakemake --profile profiles/slurm --configfile workflow/quick.yaml --jobs 8 "
    "--slurm-status-command squeue --slurm-no-account --slurm-init-seconds-before-status-checks 5"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    missing = [name for name in _PROGRAMS if not shutil.which(name)]
    if missing or os.geteuid() or not Path("/etc/slurm").is_dir():
        pytest.fail(f"Needs root, /etc/slurm and {', '.join(_PROGRAMS)}: see docs/clusters.md.")
    checkout = Checkout(tmp_path_factory.mktemp("checkout"))
    (checkout.folder / ".venv").symlink_to(sys.prefix)
    environment, config = fake_gpu_node(tmp_path_factory.mktemp("node"))
    script = f"""
        env {shlex.join(map("=".join, environment.items()))} \\
            {_THROUGH_SLURM} measure --config {shlex.join(config)}
        {_THROUGH_SLURM}
        sbatch --wait workflow/one_node.sbatch --configfile workflow/quick.yaml \\
            --config results=results/one_node -- fig3
        scontrol --oneliner show job >jobs.txt
    """
    harness = [Path(__file__).with_name("one_node.sh"), tmp_path_factory.mktemp("slurm")]
    subprocess.run([*harness, "bash", "-ec", script], cwd=checkout.folder, check=True, timeout=3600)
    return checkout


@pytest.fixture(scope="module")
def jobs(cluster):
    """What Slurm recorded of each job that the executor submitted."""
    lines = (cluster.folder / "jobs.txt").read_text().splitlines()
    every = [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]
    return [job for job in every if job.get("Comment", "").startswith("rule_")]


def test_quick_config_finishes(cluster):
    assert (cluster.results / "reproduced.md").is_file()
    assert (cluster.results / "measured" / "measurements" / "runs.csv").is_file()


def test_only_profiling_jobs_ask_for_a_gpu(jobs):
    asking = [job for job in jobs if any("gpu" in job[key] for key in job if "tres" in key.lower())]
    assert asking == [job for job in jobs if job["Comment"].startswith("rule_measure_start")]
    assert len(jobs) > len(asking) == STARTS


def test_profiling_jobs_take_turns_on_the_gpu(jobs):
    profiling = [job for job in jobs if job["Comment"].startswith("rule_measure_start")]
    first, second = sorted(profiling, key=lambda job: job["StartTime"])
    assert first["EndTime"] <= second["StartTime"]


def test_every_job_states_its_memory_and_time(jobs):
    for job in jobs:
        assert job["MinMemoryNode"] != "0"
        assert job["TimeLimit"] != "UNLIMITED"


def test_batch_script_runs_the_pipeline_in_one_job(cluster):
    assert (cluster.folder / "results" / "one_node" / LLAMA / "figures" / "fig3.png").is_file()
