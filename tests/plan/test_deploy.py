"""The files that start a plan's servers and route to them."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml
from support.ports import free_ports
from support.toy import LLAMA

from loratwin import load_profile, make_plan
from loratwin.paper.studies.logs import Mix
from loratwin.plan.deploy import deploy_files
from loratwin.plan.folder import open_plan

TESTS = Path(__file__).parents[1]
PROFILE = load_profile(LLAMA)
LOG = Mix(6, 30, zipf=3).log(PROFILE, 60)


@pytest.fixture(scope="module")
def plan():
    plan = make_plan(PROFILE, LOG, gpus=2)
    assert plan.meets_target and len(plan.gpus) == 2
    return plan


@pytest.fixture(scope="module")
def pool():
    return make_plan(PROFILE, LOG, gpus=3, layout="pool")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a plan's serve.sh with a stand-in for vLLM, and yields it and its first port."""
    monkeypatch.chdir(tmp_path)
    Path("bin").mkdir()
    Path("bin/vllm").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{TESTS}/support/fake_serve.py" "$@"\n'
    )
    Path("bin/vllm").chmod(0o755)

    @contextmanager
    def running(plan, *words, devices="4,5,6,7"):
        Path("serve.sh").write_text(deploy_files(plan, PROFILE)["serve.sh"])
        port = free_ports(len(plan.gpus))
        variables = {
            "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}",
            "FIRST_PORT": str(port),
            "CUDA_VISIBLE_DEVICES": devices,
        }
        with subprocess.Popen(
            ["sh", "serve.sh", *words],
            env=variables,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as script:
            try:
                yield script, port
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(script.pid, signal.SIGKILL)

    return running


def said_until_ready(script, servers):
    said = ""
    while said.count("is ready") < servers:
        said += (line := script.stderr.readline())
        assert line, said
    return said


def start_of(port):
    return json.loads(Path(f"{port}.json").read_text())


@pytest.mark.parametrize(("gpus_each", "devices"), [(1, ["4", "5"]), (2, ["4,5", "6,7"])])
def test_script_starts_warms_and_stops_every_server(serve, plan, gpus_each, devices):
    with serve(plan.model_copy(update={"gpus_per_server": gpus_each})) as (script, port):
        said = said_until_ready(script, 2)
        assert f"for vLLM {PROFILE.engine.vllm_version}, and this is 9.9.9" in said
        starts = [start_of(port), start_of(port + 1)]
        assert [start["devices"] for start in starts] == devices
        for number, gpu in enumerate(plan.gpus):
            assert tuple(Path(f"{port + number}.asked").read_text().split()) == gpu.adapters
            assert f"--max-loras {gpu.max_loras} " in " ".join(starts[number]["words"])
        servers = [psutil.Process(start["pid"]) for start in starts]
        script.terminate()
        script.wait(60)
        assert not psutil.wait_procs(servers, 60)[1]


def test_script_starts_one_server_by_its_number(serve, plan):
    with serve(plan, "1", devices="2") as (script, port):
        said_until_ready(script, 1)
        assert [path.name for path in Path().glob("*.json")] == [f"{port + 1}.json"]
        assert start_of(port + 1)["devices"] == "2"


@pytest.mark.parametrize(
    ("words", "message"), [(["2"], "from 0 to 1"), (["x"], "from 0 to 1"), ([], "needs 2 GPUs")]
)
def test_script_refuses_what_cannot_start(serve, plan, words, message):
    with serve(plan, *words, devices="0") as (script, _):
        assert message in script.stderr.read() and script.wait() == 2


def test_script_fails_with_a_server_that_fails(serve, plan):
    Path("broken").touch()
    with serve(plan) as (script, _):
        assert "stopped before it was ready" in script.stderr.read() and script.wait() == 3


@pytest.mark.parametrize("is_on", [True, False])
def test_script_pins_what_was_simulated(plan, is_on):
    engine = {"vllm_version": "0.30.0", "async_scheduling": is_on, "prefix_caching": is_on}
    script = deploy_files(plan, PROFILE.with_changes(engine=engine))["serve.sh"]
    words, no = script.splitlines()[-1].split(), "" if is_on else "no-"
    assert "# It is for vLLM 0.30.0." in script
    assert [w for w in words if "async" in w] == [f"--{no}async-scheduling"]
    assert [w for w in words if "prefix" in w] == [f"--{no}enable-prefix-caching"]
    assert {"--max-num-seqs", "--max-num-batched-tokens"} <= set(words)


def test_released_plan_keeps_its_script():
    folder = TESTS / "released" / "5a4ea1d" / "plan"
    assert deploy_files(*open_plan(folder))["serve.sh"] == (folder / "serve.sh").read_text()


def test_manifests_fit_the_kubernetes_schemas(plan, pool):
    for each, replicas in [(plan, [1, 1, 3]), (pool, [3])]:
        documents = list(yaml.safe_load_all(deploy_files(each, PROFILE)["kubernetes.yaml"]))
        for document in documents:
            kubernetes_validate.validate(document, "1.33", strict=True)
        specs = [document["spec"] for document in documents if document["kind"] == "Deployment"]
        assert [spec["replicas"] for spec in specs] == replicas
        (container,) = specs[0]["template"]["spec"]["containers"]
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    container["startupProbe"]["typo"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(documents[0], "1.33", strict=True)


def test_host_memory_grows_with_the_adapters(plan):
    def memory_gib(rank):
        adapters = [each.model_copy(update={"rank": rank}) for each in plan.adapters]
        text = deploy_files(plan.model_copy(update={"adapters": adapters}), PROFILE)
        deployments = list(yaml.safe_load_all(text["kubernetes.yaml"]))[:4:2]
        pods = [each["spec"]["template"]["spec"] for each in deployments]
        return sum(int(p["containers"][0]["resources"]["limits"]["memory"][:-2]) for p in pods)

    assert memory_gib(512) > memory_gib(8) + 4


def test_only_a_pool_behind_scorers_gets_a_gateway_config(plan, pool):
    config = yaml.safe_load(deploy_files(pool, PROFILE)["gateway.yaml"])
    weights = {p["pluginRef"]: p.get("weight") for p in config["schedulingProfiles"][0]["plugins"]}
    assert set(weights) == {plugin["type"] for plugin in config["plugins"]}
    assert weights["prefix-cache-scorer"] == 2 * weights["queue-scorer"]
    assert "gateway.yaml" not in deploy_files(plan, PROFILE)


def test_litellm_gets_the_plans_weights(plan):
    entries = yaml.safe_load(deploy_files(plan, PROFILE)["litellm.yaml"])["model_list"]
    found = {
        (entry["model_name"], entry["litellm_params"]["api_base"]): entry["litellm_params"][
            "weight"
        ]
        for entry in entries
    }
    assert found == {
        (name, f"http://127.0.0.1:{8000 + number}/v1"): weight
        for number, gpu in enumerate(plan.gpus)
        for name, weight in zip(gpu.adapters, gpu.weights, strict=True)
    }
    assert max(Counter(name for name, _ in found).values()) == 2


@pytest.mark.parametrize("name", ["1e3", "no", "null", "a: b #c", "0x1F", "😀", "~"])
def test_names_stay_text_in_yaml(plan, name):
    gpu = plan.gpus[0].model_copy(update={"adapters": (name,), "weights": (1.0,)})
    adapter = plan.adapters[0].model_copy(update={"name": name})
    named = plan.model_copy(update={"gpus": (gpu,), "adapters": (adapter,)})
    (entry,) = yaml.safe_load(deploy_files(named, PROFILE)["litellm.yaml"])["model_list"]
    assert entry["model_name"] == name


def test_no_config_is_written_that_would_route_otherwise(plan, pool):
    for router, is_written in (("weights", True), ("least-loaded", False), ("scorers", False)):
        files = deploy_files(pool.model_copy(update={"router": router}), PROFILE)
        assert ("litellm.yaml" in files) == is_written
    for name in ("a*", "os.environ/KEY"):
        adapters = (*plan.adapters, plan.adapters[0].model_copy(update={"name": name}))
        assert "litellm.yaml" not in deploy_files(
            plan.model_copy(update={"adapters": adapters}), PROFILE
        )


def test_pod_has_a_deadline_to_warm_up_and_each_plan_names_of_its_own(plan):
    deployment = next(yaml.safe_load_all(deploy_files(plan, PROFILE)["kubernetes.yaml"]))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert "postStart" not in container["lifecycle"] and "exec" in container["startupProbe"]
    assert (
        deployment["spec"]["progressDeadlineSeconds"] > container["startupProbe"]["timeoutSeconds"]
    )
    assert deployment["metadata"]["name"] == f"{plan.name}-0" != "vllm-0"
