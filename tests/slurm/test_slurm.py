"""The quick config through a real one-node Slurm, with the fake vLLM on two made-up GPUs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from workflow.fake_gpu import STARTS, fake_gpu_node, write_program
from workflow.project import LLAMA, Project

pytestmark = pytest.mark.slurm

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "ip")
_ON_GPUS = "rule_(measure_start|check_node)"
# This Slurm has no accounting, and its jobs are short.
_THROUGH_SLURM = (
    ".venv/bin/snakemake --profile profiles/slurm --configfile workflow/quick.yaml --jobs 8 "
    "--slurm-status-command squeue --slurm-no-account --slurm-init-seconds-before-status-checks 5"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    missing = [name for name in _PROGRAMS if not shutil.which(name)]
    if missing or os.geteuid() or not Path("/etc/slurm").is_dir():
        pytest.fail(f"Needs root, /etc/slurm and {', '.join(_PROGRAMS)}: see docs/maintaining.md.")
    project = Project(tmp_path_factory.mktemp("project"))
    (project.folder / ".venv").symlink_to(sys.prefix)
    node = tmp_path_factory.mktemp("node")
    environment, config = fake_gpu_node(node, count=2)
    # Slurm keeps the nodes that a job got, which here is always one, and not those asked for.
    write_program(
        node / "bin" / "sbatch",
        f'echo "$@" >>"{project.folder}/submitted.txt"\nexec {shutil.which("sbatch")} "$@"',
    )
    on_gpus = f"env {shlex.join(map('='.join, environment.items()))}"
    config = shlex.join(config)
    script = f"""
        export PATH="{node / "bin"}:$PATH"
        {on_gpus} {_THROUGH_SLURM} measure check_node --config {config}
        {on_gpus} sbatch --wait --gpus=2 --mem=4G --output=small.log workflow/one_node.sbatch \\
            measure --configfile workflow/quick.yaml --config results=results/small {config} || true
        {on_gpus} SBATCH_WAIT=1 SBATCH_JOB_NAME=sized bash workflow/one_node.sbatch \\
            measure --configfile workflow/quick.yaml --config results=results/sized {config}
        LORATWIN_CACHE=/dev/null {_THROUGH_SLURM} measure \\
            --config measure=true results=results/login || true
        {_THROUGH_SLURM}
        sbatch --wait workflow/one_node.sbatch --configfile workflow/quick.yaml \\
            --config results=results/one_node -- fig3
        scontrol --oneliner show job >jobs.txt
    """
    harness = [Path(__file__).with_name("one_node.sh"), tmp_path_factory.mktemp("slurm")]
    subprocess.run([*harness, "bash", "-ec", script], cwd=project.folder, check=True, timeout=3600)
    return project


@pytest.fixture(scope="module")
def records(cluster):
    """What Slurm recorded of each job."""
    lines = (cluster.folder / "jobs.txt").read_text().splitlines()
    return [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]


@pytest.fixture(scope="module")
def jobs(records):
    """Those that the executor submitted."""
    return [job for job in records if job.get("Comment", "").startswith("rule_")]


def test_quick_config_finishes(cluster):
    assert (cluster.results / "reproduced.md").is_file()
    assert (cluster.results / "measured" / "measurements" / "runs.csv").is_file()


def test_only_profiling_jobs_ask_for_a_gpu(jobs):
    asking = [job for job in jobs if any("gpu" in job[key] for key in job if "tres" in key.lower())]
    assert asking == [job for job in jobs if re.match(_ON_GPUS, job["Comment"])]
    assert len(jobs) > len(asking) == STARTS + 1


def test_server_of_two_gpus_asks_for_one_node(cluster):
    lines = (cluster.folder / "submitted.txt").read_text().splitlines()
    asking = [set(line.split()) for line in lines if re.search(_ON_GPUS, line)]
    assert len(asking) == STARTS + 1
    assert all({"--gpus=2", "--nodes=1"} <= options for options in asking)


def test_each_start_asks_for_the_memory_of_its_adapters_in_both_workers(jobs):
    asked = {
        job["Comment"]: job["MinMemoryNode"] for job in jobs if re.match(_ON_GPUS, job["Comment"])
    }
    assert asked == {
        "rule_measure_start_wildcards_slots2-rank32": "19G",
        "rule_measure_start_wildcards_slots4-rank32": "24G",
        "rule_check_node": "24G",
    }


def test_profiling_jobs_take_turns_on_the_gpu(jobs):
    profiling = [job for job in jobs if job["Comment"].startswith("rule_measure_start")]
    first, second = sorted(profiling, key=lambda job: job["StartTime"])
    assert first["EndTime"] <= second["StartTime"]


def test_every_job_states_its_memory_and_time(jobs):
    for job in jobs:
        assert job["MinMemoryNode"] != "0"
        assert job["TimeLimit"] != "UNLIMITED"


def test_job_with_too_little_memory_stops_before_any_server_starts(cluster):
    log = (cluster.folder / "small.log").read_text()
    assert "the Slurm job has 4.0. Ask Slurm for --mem=24G" in log
    assert not list((cluster.folder / "results" / "small").rglob("server.log"))


def test_login_node_goes_on_to_the_install_without_a_gpu(cluster):
    log = cluster.folder / "results" / "login" / "logs" / "measured" / "build_vllm.log"
    assert log.read_text().startswith("Error: Cannot build /dev/null/vllm/server-gpu")


def test_batch_script_sizes_its_own_job(cluster, records):
    (job,) = [job for job in records if job["JobName"] == "sized"]
    assert (job["MinMemoryNode"], job["TresPerJob"]) == ("32G", "gres:gpu:2")
    assert (cluster.folder / "results" / "sized" / "measured" / "measurements").is_dir()


def test_batch_script_runs_the_pipeline_in_one_job(cluster):
    assert (cluster.folder / "results" / "one_node" / LLAMA / "figures" / "fig3.png").is_file()
