import os
import re
import shutil
import sys
from functools import partial

import pytest
from workflow.fake_gpu import nvml_state, use_fake_gpus, write_program
from workflow.project import ROOT

from loratwin.core.errors import InputError
from loratwin.measure.environments import ensure_environment
from loratwin.measure.live import (
    ProfilingSettings,
    check_remaining,
    gpus,
    measure_start,
    node_check,
    plan_starts,
    requested_gib,
    visible_gpus,
)
from loratwin.measure.live.node_check import check_node

GIB = 2**30
OLD_DRIVER = {"driver": "550.54.15", "cuda": 12040}
BUSY = {"used_mib": 20_000}


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Call it to change the node, which at first passes."""
    monkeypatch.setenv("LORATWIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    set_free_disk(monkeypatch, 100)
    use_fake_gpus(monkeypatch, tmp_path)
    return partial(use_fake_gpus, monkeypatch, tmp_path)


@pytest.fixture
def failures(node, tmp_path):
    def check(**changes):
        try:
            check_remaining(
                ProfilingSettings(**{"effort": "thorough"} | changes), tmp_path / "work"
            )
        except InputError as error:
            return [line.strip() for line in str(error).splitlines()]
        return []

    return check


@pytest.fixture
def own_vllm(tmp_path):
    write_program(tmp_path / "own" / "vllm", "exit 1")
    write_program(tmp_path / "own" / "python", f'exec "{sys.executable}" "$@"')
    return str(tmp_path / "own" / "vllm")


def set_free_disk(monkeypatch, free_gib):
    usage = shutil.disk_usage(ROOT)._replace(free=free_gib * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_idle_node_passes_and_nothing_is_installed(failures, tmp_path):
    assert failures() == []
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("state", "line"),
    [
        ({"driver": None}, "GPU: NVIDIA's driver does not answer.*Run on a GPU node"),
        ({"gpus": []}, "GPU: Profiling needs 1 NVIDIA GPU and sees 0. Run it on"),
        (OLD_DRIVER, r"Driver: 550.54.15 runs CUDA 12.4.* 580 .*vllm==0\.19\.1.*--vllm"),
        ({"driver": "470.82", "cuda": 11040}, "Driver: .*Update it to 580 or newer: every"),
        ({"cuda": None}, "Driver: .*Install the driver's libcuda"),
        ({"gpus": [{"capability": (7, 0)}]}, r"GPU: .* 7\.0, .* needs 7\.5. Use a newer"),
        ({"gpus": [{"memory_mib": 15360}]}, "Weights: qwen2.5-7b takes 14.2 .* smaller model"),
        ({"gpus": [BUSY]}, "GPU memory: GPU 0 has 60.1 GiB free; vLLM needs 1 with 73.3 .*End"),
        ({"host_gib": 32}, "Host memory: .*slots256-rank32 needs 39.3 GiB, and the node has 32"),
        ({"available_gib": 30}, "Host memory: .*other programs leave 30.0. End some"),
    ],
)
def test_each_fault_gets_one_line_with_its_mend(node, failures, state, line):
    node(**state)
    (failure,) = failures()
    assert re.match(line, failure)


def test_all_faults_are_reported_together(node, failures, monkeypatch):
    node(gpus=[BUSY | {"capability": (7, 0)}], host_gib=16, **OLD_DRIVER)
    set_free_disk(monkeypatch, 5)
    monkeypatch.setenv("PATH", "")
    heading, *lines = failures()
    topics = ["Driver", "GPU", "GPU memory", "Host memory", "Disk", "C compiler"]
    assert "fails 6 of" in heading
    assert [line.partition(":")[0] for line in lines] == topics


def test_driver_needs_follow_the_pinned_cuda():
    pins = (ROOT / "envs" / "vllm" / "server-gpu.txt").read_text()
    assert f"\nnvidia-cuda-runtime=={node_check.PINNED_CUDA}." in pins


def test_own_vllm_is_not_held_to_what_the_pinned_one_needs(node, failures, own_vllm, monkeypatch):
    node(gpus=[{"capability": (7, 0)}], **OLD_DRIVER)
    set_free_disk(monkeypatch, 5)
    assert len(failures()) == 1 + 3
    assert failures(vllm=own_vllm) == []


@pytest.mark.parametrize(
    ("gpu", "server_args"),
    [
        (BUSY, "--gpu-memory-utilization 0.7"),
        (BUSY, "--gpu_memory_util=0.7"),
        ({"memory_mib": 15360}, "-tp 2"),
        ({"memory_mib": 15360}, "--quantization fp8"),
        ({"memory_mib": 15360}, "--cpu-offload-gb 8"),
    ],
)
def test_arguments_that_save_gpu_memory_count(node, failures, gpu, server_args):
    node(gpus=[gpu, gpu])
    assert failures()
    assert failures(server_args=server_args.split()) == []


def test_gpu_that_another_program_fills_is_passed_over(node, tmp_path):
    node(gpus=[BUSY, {}])
    settings = ProfilingSettings()
    assert [gpu.number for gpu in check_node(settings, plan_starts(settings), tmp_path)] == [1]


def test_memory_that_an_ended_server_is_still_freeing_is_no_fault(node, failures, monkeypatch):
    node(gpus=[BUSY])
    monkeypatch.setattr(
        node_check.time, "sleep", lambda _: os.environ.update(FAKE_NVML=nvml_state())
    )
    assert failures() == []


def test_gpu_that_another_profiling_job_holds_is_waited_for(node, own_vllm, tmp_path, monkeypatch):
    class Waited(Exception):
        pass

    def note(message):
        raise Waited(message)

    node(gpus=[BUSY], available_gib=1)
    monkeypatch.setattr(gpus, "note", note)
    with gpus.claimed(visible_gpus(), 1), pytest.raises(Waited, match="Waiting for another"):
        measure_start(ProfilingSettings(vllm=own_vllm), "no-lora", tmp_path / "work")


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_MEM_PER_NODE": "32768"},
        {"SLURM_MEM_PER_CPU": "4096", "SLURM_CPUS_ON_NODE": "8"},
        {"SLURM_MEM_PER_GPU": "32768", "SLURM_GPUS_ON_NODE": "1"},
    ],
)
def test_small_slurm_job_is_told_a_request_that_passes(failures, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (failure,) = failures()
    asked_gib = int(re.search(r"Slurm job has 32.0. Ask Slurm for --mem=(\d+)G", failure)[1])
    assert asked_gib == requested_gib(ProfilingSettings(effort="thorough"))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(1024 * asked_gib))
    assert failures() == []


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 24 * GIB}),
        ("0::/", {"memory.max": 24 * GIB}),
        ("5:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 24 * GIB}),
    ],
)
def test_limit_of_any_enclosing_cgroup_counts(failures, tmp_path, membership, limits):
    (tmp_path / "cgroup").write_text(membership)
    for name, limit in limits.items():
        (tmp_path / "cgroups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cgroups" / name).write_text(f"{limit}\n")
    (failure,) = failures()
    assert "the cgroup's limit is 24.0" in failure
    assert failures(effort="quick") == []


def test_install_and_results_on_one_disk_are_added_up(failures, monkeypatch):
    set_free_disk(monkeypatch, 9.2)
    (failure,) = failures()
    assert re.match("Disk: 9.5 GiB .* 9.2 are free. .*LORATWIN_CACHE", failure)


def test_cache_that_cannot_be_made_is_named(failures, tmp_path):
    (tmp_path / "cache").touch()
    (failure,) = failures()
    assert failure.startswith(f"Disk: {tmp_path / 'cache'} is not a writable folder")


def test_build_alone_refuses_a_disk_that_is_too_small(node, monkeypatch):
    set_free_disk(monkeypatch, 5)
    with pytest.raises(InputError, match=r"server-gpu takes 9 GiB, .* has 5\.0 free"):
        ensure_environment("server-gpu")


def test_compiler_that_cannot_compile_is_quoted(failures, tmp_path, monkeypatch):
    write_program(tmp_path / "cc", "echo 'stdlib.h: No such file' >&2; echo more >&2; exit 1")
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    (failure,) = failures()
    assert "builds no library (stdlib.h: No such file). Install gcc" in failure


def test_headers_are_those_of_the_python_that_runs_vllm(failures, own_vllm, tmp_path):
    write_program(tmp_path / "own" / "python", f"echo {tmp_path}")
    (failure,) = failures(vllm=own_vllm)
    assert failure.startswith(f"Python's headers: {tmp_path / 'Python.h'} is missing")


def test_start_checks_its_node_before_the_install(node, tmp_path):
    node(**OLD_DRIVER)
    with pytest.raises(InputError, match="Driver: "):
        measure_start(ProfilingSettings(), "no-lora", tmp_path / "work")
    assert not (tmp_path / "cache").exists()


def test_finished_plan_needs_nothing_of_the_node(fake, monkeypatch):
    fake.measure("no memory")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    check_remaining(fake.settings(), fake.work)
    fake.measure()
    with pytest.raises(InputError, match="Host memory"):
        fake.measure(server_args=["--seed=1"])
