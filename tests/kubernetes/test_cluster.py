"""Every kind of plan on a real Kubernetes API, and then the next day's over it."""

import json
import subprocess
import time
from pathlib import Path
from urllib.parse import urlparse

import pytest
import yaml
from support.cluster import control_plane, is_ready
from support.days import PAID, write_day
from support.faults import H

pytestmark = pytest.mark.kubernetes
KEDA_PYTHON = Path(__file__).parents[2] / ".venv-keda" / "bin" / "python"
# The package's classes are generated from KEDA's own definitions. They drop a key that they lack.
AS_KEDA_READS_IT = """
import json, sys
from cloudcoil.models.keda.v1alpha1 import ScaledObject
found = ScaledObject.model_validate(json.load(sys.stdin))
print(found.model_dump_json(by_alias=True, exclude_unset=True))
"""
ANY_SCALED_OBJECT = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: scaledobjects.keda.sh}
spec:
  group: keda.sh
  scope: Namespaced
  names: {kind: ScaledObject, plural: scaledobjects}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
KINDS = {
    "placement": "",
    "standby": "--spare 1",
    "tiers": f"--ttft-p99 10s {PAID}",
    "parallel": "--tensor-parallel 2",
    "pool": "--layout pool",
    "schedule": "--layout pool --schedule 1h",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.kubectl("apply", "-f", "-", text=ANY_SCALED_OBJECT)
        cluster.kubectl("wait", "--for=condition=Established", "crd/scaledobjects.keda.sh")
        yield cluster


def pods_of(cluster, plan):
    pods = [pod for pod in cluster.get("pods") if "deletionTimestamp" not in pod["metadata"]]
    return [pod for pod in pods if pod["metadata"]["labels"]["app"].startswith(f"{plan['name']}-")]


def unserved(cluster, pods, plan, names):
    """Those that a router may send to a Service with no ready pod, or with one that lacks them."""
    ready, held = list(filter(is_ready, pods)), {}
    for pod in ready:
        own = {word.partition("=")[0] for word in pod["spec"]["containers"][0]["args"]}
        app = pod["metadata"]["labels"]["app"]
        held[app] = held.get(app, own) & own
    if plan["layout"] == "pool":
        return names - held.get(f"{plan['name']}-pool", set())
    configs = [cluster.router_configs.get(pod["metadata"]["name"]) for pod in ready]
    missing = set() if any(configs) else set(names)
    for config in filter(None, configs):
        routes = [(e["model_name"], urlparse(e["litellm_params"]["api_base"])) for e in config]
        missing |= names - {name for name, _ in routes}
        missing |= names & {name for name, url in routes if name not in held.get(url.hostname, ())}
    return missing


def gpus_of(pods):
    limits = (pod["spec"]["containers"][0]["resources"].get("limits", {}) for pod in pods)
    return sum(int(each.get("nvidia.com/gpu", 0)) for each in limits)


def play_kubelet(cluster, plan, is_done, must_serve=frozenset()):
    """Starts one pod at a time, and returns the most GPUs that were ever asked for."""
    most, deadline_s = 0, time.monotonic() + 300
    while not is_done(pods := pods_of(cluster, plan)):
        assert time.monotonic() < deadline_s
        assert unserved(cluster, pods, plan, must_serve) == set()
        most = max(most, gpus_of(pods))
        for pod in [pod for pod in pods if not is_ready(pod)][:1]:
            cluster.start(pod)
    return most


def total_gpus(plan):
    return len(plan["gpus"]) * plan["gpus_per_server"]


def settle(cluster, plan):
    names = {adapter["name"] for adapter in plan["adapters"]}

    def is_settled(pods):
        is_whole = all(map(is_ready, pods)) and gpus_of(pods) == total_gpus(plan)
        return is_whole and not unserved(cluster, pods, plan, names)

    play_kubelet(cluster, plan, is_settled)
    return names


@pytest.mark.parametrize("kind", KINDS)
def test_next_day_is_rolled_out_and_no_adapter_is_ever_without_a_server(kind, cluster, loratwin):
    hours = (0, 24) if kind == "schedule" else (14, 14.5)
    rate_per_s = 4 if kind == "schedule" else 16
    write_day("monday.csv", 20, rate_per_s, hours=hours)
    write_day("tuesday.csv", 24, 1.6 * rate_per_s, seed=1, hours=hours)
    monday = loratwin(f"plan monday.csv {H} {KINDS[kind]} --name {kind} --out monday --json").json
    tuesday = loratwin("plan tuesday.csv --from monday --out tuesday --json").json
    assert tuesday["rollout"]["restarted_servers"] and len(tuesday["gpus"]) > len(monday["gpus"])

    cluster.kubectl("apply", "--validate=strict", "-f", "monday/kubernetes.yaml")
    names = settle(cluster, monday)
    before = {pod["metadata"]["name"] for pod in pods_of(cluster, monday)}
    with subprocess.Popen(["sh", "tuesday/rollout.sh"], env=cluster.variables) as script:
        try:
            most = play_kubelet(cluster, tuesday, lambda _: script.poll() is not None, names)
        finally:
            script.kill()
    assert script.returncode == 0
    assert most <= total_gpus(tuesday) + tuesday["rollout"]["spare_gpus"]
    settle(cluster, tuesday)
    assert cluster.kubectl("diff", "-f", "tuesday/kubernetes.yaml") == ""
    kept = [pod for pod in pods_of(cluster, tuesday) if pod["metadata"]["name"] in before]
    untouched = len(monday["gpus"]) - len(tuesday["rollout"]["restarted_servers"])
    assert gpus_of(kept) == untouched * monday["gpus_per_server"]
    addresses = {each["metadata"]["name"] for each in cluster.get("services")}
    assert (f"{kind}-pool" if monday["layout"] == "pool" else kind) in addresses
    assert kind != "schedule" or len(cluster.get("scaledobjects")) == 1


def test_two_plans_share_a_namespace_and_a_plain_apply_arrives_too(cluster, loratwin):
    write_day("monday.csv", 20, 16, hours=(14, 14.5))
    write_day("tuesday.csv", 24, 25, seed=1, hours=(14, 14.5))
    one = loratwin(f"plan monday.csv {H} --out one --json").json
    other = loratwin(f"plan monday.csv {H} --tpot 50ms --out other --json").json
    later = loratwin("plan tuesday.csv --from one --out later --json").json
    for folder, plan in (("one", one), ("other", other), ("later", later), (None, other)):
        if folder:
            cluster.kubectl("apply", "-f", f"{folder}/kubernetes.yaml")
        assert settle(cluster, plan)
    assert cluster.kubectl("diff", "-f", "other/kubernetes.yaml") == ""


def test_thousands_of_adapters_fit_the_limits_of_an_object(cluster, loratwin):
    rows = "".join(f"a-tenant-with-a-long-name-{number},0.001\n" for number in range(2000))
    Path("rates.csv").write_text(f"adapter,rate\n{rows}")
    plan = loratwin(f"plan rates.csv {H} --rank 8 --name many --json").json
    cluster.kubectl("apply", "-f", "plan/kubernetes.yaml")
    assert len(settle(cluster, plan)) == 2000


def test_schedule_fits_kedas_definition(loratwin):
    def as_read(document):
        words = [KEDA_PYTHON, "-c", AS_KEDA_READS_IT]
        return json.loads(subprocess.check_output(words, input=json.dumps(document).encode()))

    assert loratwin(f"plan {write_day('day.csv', 8, 4)} {H} {KINDS['schedule']}").code == 0
    document = yaml.safe_load(Path("plan/keda.yaml").read_text())
    assert as_read(document) == document
    document["spec"]["typo"] = 1
    assert as_read(document) != document
