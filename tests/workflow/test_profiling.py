import os
import re
import subprocess
import sys

import pytest
from workflow.fake_gpu import STARTS, fake_gpu, fake_gpu_node, use_fake_gpus, write_program
from workflow.project import LLAMA, Project, default_config

from loratwin.core.errors import InputError
from loratwin.measure import Measurements
from loratwin.paper.pipeline.config import checked_config
from loratwin.paper.pipeline.profiling import seen_gpu_gib, work_folder


def config_with(gpu_gib=None, **changes):
    return checked_config(default_config() | changes, gpu_gib)


@pytest.mark.parametrize(
    ("measure", "gpu_gib", "is_added"),
    [("auto", 80, True), ("auto", None, False), ("true", None, True), (False, 80, False)],
)
def test_measured_testbed_is_added_when_asked_or_a_gpu_is_visible(measure, gpu_gib, is_added):
    names = [testbed.name for testbed in config_with(gpu_gib, measure=measure).testbeds]
    assert ("measured" in names) == is_added


def test_login_node_carries_on_with_the_model_that_a_small_gpu_chose(tmp_path):
    on_login_node = {"measure": True, "results": tmp_path}
    assert config_with(**on_login_node).profiling.model == "qwen2.5-7b"
    chosen = config_with(24, results=tmp_path).profiling
    assert chosen.model == "qwen2.5-3b"
    work_folder(chosen, tmp_path).mkdir(parents=True)
    assert config_with(**on_login_node).profiling == chosen


def test_measured_testbed_may_stand_alone_with_its_own_settings():
    (testbed,) = config_with(80, testbeds=[{"name": "measured", "sweep": {"shards": 3}}]).testbeds
    assert (testbed.is_profiled, testbed.sweep.shards) == (True, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"measure": "sometimes"}, "measure: give auto, true or false"),
        ({"profiling": {"model": "absent"}}, "Unknown model"),
        ({"profiling": {"name": LLAMA}}, "also profiling.name"),
        ({"profiling": {"efort": "quick"}}, "profiling.efort: unknown key"),
    ],
)
def test_bad_value_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        config_with(80, **changes)


def test_cluster_job_decides_as_the_node_that_submitted_it(tmp_path, monkeypatch):
    monkeypatch.setenv("LORATWIN_SEEN_GPU_GIB", "")
    use_fake_gpus(monkeypatch, tmp_path, gpus=[{"memory_mib": 24 * 1024}])
    assert seen_gpu_gib(is_main_process=False) is None
    assert seen_gpu_gib(is_main_process=True) == 24


def test_visible_gpu_gets_every_result_from_its_own_measurements(tmp_path):
    arguments = ["--dry-run", "--config", "measure=auto", "testbeds=[]"]
    output = Project(tmp_path).run(*arguments, **fake_gpu(tmp_path))
    jobs = dict(re.findall(r"^(?:local)?rule (\w+):\n((?:    .*\n)+)", output, re.MULTILINE))
    assert {"build_vllm", "calibrate", "validate", "train_models", "draw_fig7"} <= set(jobs)
    assert "shipped" not in output
    assert output.index("Estimated time") < output.index("rule ")
    assert [name for name, job in jobs.items() if "gpu=1" in job] == ["measure_start"]
    assert "threads: 2" in jobs["measure_start"]  # every core, so it runs alone


def test_each_start_asks_for_one_node_and_its_own_memory(tmp_path):
    config = ["measure=true", "profiling={effort: thorough, server_args: [-tp, 2]}"]
    output = Project(tmp_path).run("--dry-run", "measure", "--config", *config)
    jobs = dict(re.findall(r"wildcards: start=(\S+)\n(?:    .*\n)*?    resources: (.*)", output))
    assert all("gpu=2, nodes=1" in resources for resources in jobs.values())
    assert f"mem_mb={17 * 1024}," in jobs["no-lora"]
    assert f"mem_mb={93 * 1024}," in jobs["slots256-rank32"]


@pytest.mark.parametrize("target", ["measure", "check_node"])
def test_gpu_node_is_checked_before_the_install(tmp_path, target):
    environment = fake_gpu(tmp_path, driver="550.54.15", cuda=12040)
    environment["LORATWIN_CACHE"] = str(tmp_path / "cache")
    output = Project(tmp_path).run(target, "--config", "measure=auto", check=False, **environment)
    assert "Driver: 550.54.15 runs CUDA 12.4" in output
    assert not (tmp_path / "cache").exists()


def test_login_node_builds_without_a_gpu(tmp_path):
    (tmp_path / "cache").touch()  # stops the build at its first step
    environment = fake_gpu(tmp_path, count=0) | {"LORATWIN_CACHE": str(tmp_path / "cache")}
    output = Project(tmp_path).run(
        "build_vllm", "--config", "measure=true", check=False, **environment
    )
    assert "Error: Cannot build" in output


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("measure=auto", "--gpus=1 --mem=32G"),
        ("measure=false", "--gpus=1 --mem=32G"),
        ("profiling={effort: thorough, server_args: [-tp, 2]}", "--gpus=2 --mem=93G"),
    ],
)
def test_batch_script_submits_itself_with_what_the_config_needs(tmp_path, config, options):
    Project(tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    write_program(tmp_path / "bin" / "sbatch", 'echo "$@"')
    command = ["workflow/one_node.sbatch", "fig3", "--config", config]
    variables = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": ""}
    submitted = subprocess.check_output(
        ["bash", *command], cwd=tmp_path, env=os.environ | variables, text=True
    )
    assert submitted == f"{options} {' '.join(command)}\n"


def test_finished_measurement_is_not_repeated_even_when_forced(tmp_path):
    project = Project(tmp_path)
    environment, config = fake_gpu_node(tmp_path / "node")
    project.run("measure", "--config", *config, **environment)
    measurements = Measurements.load(project.results / "measured" / "measurements")
    assert (measurements.testbed.device, len(measurements.capacity)) == ("Fake GPU", STARTS)
    planned = project.planned("measure", "--forceall", "--config", *config, **environment)
    assert planned == {"collect_measurements", "measure"}
