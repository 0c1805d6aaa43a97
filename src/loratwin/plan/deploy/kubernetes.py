"""Kubernetes manifests for a plan's servers, and the gateway's config for a pool."""

import math

from loratwin.core.estimate.budget import pinned_gib
from loratwin.core.profile import Profile
from loratwin.core.twin.routers import Scorers
from loratwin.plan.deploy.flags import FIRST_PORT, server_flags
from loratwin.plan.deploy.script import heading, vllm_release, warm_up_code
from loratwin.plan.deploy.yaml_text import Quoted, yaml_text
from loratwin.plan.sizing import PROCESSES_GIB, SHARED_MEMORY_GIB
from loratwin.plan.stored import GpuPlan, Plan

_FILTER = "utilization-detector"
_ADAPTERS = "adapters"  # the volume's claim, and its folder
_CPUS_PER_GPU, _CPUS_PER_SERVER = 1, 3
_LONGEST_PULL_S, _LONGEST_START_S, _WARM_UP_S_EACH, _PROBE_EVERY_S = 1200, 1800, 2, 10


def kubernetes_yaml(plan: Plan, profile: Profile) -> str:
    """A Deployment and a Service for each server of a placement, or for a whole pool."""
    servers = {f"{plan.name}-{number}": (gpu, 1) for number, gpu in enumerate(plan.gpus)}
    if plan.layout == "pool":
        servers = {f"{plan.name}-pool": (plan.gpus[0], len(plan.gpus))}
    documents = []
    for name, (gpu, replicas) in servers.items():
        deadline_s = _LONGEST_PULL_S + _start_allowance_s(gpu)
        pod = _pod(plan, profile, gpu)
        documents += [_deployment(name, replicas, pod, deadline_s), _service(name)]
    notes = [
        f"It needs nodes with {profile.device}: add a nodeSelector if your cluster has others.",
        f"It needs a PersistentVolumeClaim named {_ADAPTERS}, with a folder for each adapter.",
        "An optional Secret named vllm may hold HF_TOKEN and VLLM_API_KEY.",
    ]
    return yaml_text([*heading(plan, profile), *notes], *documents)


def gateway_yaml(plan: Plan, scorers: Scorers) -> str:
    weights = {
        "queue-scorer": scorers.queue,
        "kv-cache-utilization-scorer": scorers.kv_cache,
        "prefix-cache-scorer": scorers.prefix,
        "lora-affinity-scorer": scorers.lora,
    }
    weights = {name: int(w) if w == int(w) else w for name, w in weights.items() if w}
    limits = {
        "queueDepthThreshold": scorers.waiting_limit,
        "kvCacheUtilThreshold": scorers.kv_limit,
    }
    references = [{"pluginRef": name, "weight": weight} for name, weight in weights.items()]
    config = {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": [{"type": _FILTER, "parameters": limits}, *({"type": name} for name in weights)],
        "schedulingProfiles": [
            {"name": "default", "plugins": [{"pluginRef": _FILTER}, *references]}
        ],
    }
    notes = [
        "The simulated filter and scorers, for llm-d's router.",
        f"Its InferencePool selects the pods with app: {plan.name}-pool, on port {FIRST_PORT}.",
    ]
    if scorers.refresh_ms != Scorers().refresh_ms:
        notes.append(f"Have it poll the servers' metrics every {scorers.refresh_ms:g} ms.")
    return yaml_text(notes, config)


def _start_allowance_s(gpu: GpuPlan) -> int:
    return _LONGEST_START_S + _WARM_UP_S_EACH * len(gpu.adapters)


def _deployment(name: str, replicas: int, pod: dict, deadline_s: int) -> dict:
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "replicas": replicas,
            "progressDeadlineSeconds": deadline_s,
            # The default would start a new pod first, for which the plan has no GPU.
            "strategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1},
            },
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
        },
    }


def _service(name: str) -> dict:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name},
        "spec": {"selector": {"app": name}, "ports": [{"name": "http", "port": FIRST_PORT}]},
    }


def _pod(plan: Plan, profile: Profile, gpu: GpuPlan) -> dict:
    paths = {name: f"/{_ADAPTERS}/{name}" for name in gpu.adapters}
    address = ["--host", "0.0.0.0", "--port", str(FIRST_PORT)]
    words = [plan.model, *address, *server_flags(gpu, profile, paths)]
    probe = {
        "httpGet": {"path": "/health", "port": FIRST_PORT},
        "periodSeconds": _PROBE_EVERY_S,
        "timeoutSeconds": 5,
    }
    warm_up = ["python3", "-c", warm_up_code(), str(FIRST_PORT), Quoted(vllm_release(profile))]
    container = {
        "name": "vllm",
        "image": f"vllm/vllm-openai:v{vllm_release(profile)}",
        "command": ["vllm", "serve"],
        # Kubernetes expands $(NAME) in arguments, and reads $$ as a plain $.
        "args": [Quoted(word.replace("$", "$$")) for word in words],
        "envFrom": [{"secretRef": {"name": "vllm", "optional": True}}],
        "ports": [{"name": "http", "containerPort": FIRST_PORT}],
        "resources": _resources(plan, profile, gpu),
        # A pod gets no traffic until it is warm, and is restarted if that takes too long.
        "startupProbe": {
            "exec": {"command": warm_up},
            "timeoutSeconds": _start_allowance_s(gpu),
            "failureThreshold": 1,
        },
        "readinessProbe": probe,
        "livenessProbe": probe | {"failureThreshold": 6},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    shared = {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_GIB * plan.gpus_per_server}Gi"}
    volumes: list[dict] = [{"name": "shm", "emptyDir": shared}]
    if gpu.adapters:
        mount = {"name": _ADAPTERS, "mountPath": f"/{_ADAPTERS}", "readOnly": True}
        container["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}, mount]
        volumes.append({"name": _ADAPTERS, "persistentVolumeClaim": {"claimName": _ADAPTERS}})
    # A Service would otherwise set variables that begin with VLLM_, which vLLM reads as its own.
    return {"enableServiceLinks": False, "containers": [container], "volumes": volumes}


def _resources(plan: Plan, profile: Profile, gpu: GpuPlan) -> dict:
    names, gpus = set(gpu.adapters), plan.gpus_per_server
    ranks = sorted(adapter.rank for adapter in plan.adapters if adapter.name in names)
    ranks = ranks[::-1][: gpu.max_cpu_loras]
    host_gib = math.ceil(pinned_gib(profile, ranks) + gpus * (PROCESSES_GIB + SHARED_MEMORY_GIB))
    needs = {"nvidia.com/gpu": gpus, "memory": f"{host_gib}Gi"}
    cpus = _CPUS_PER_SERVER + _CPUS_PER_GPU * gpus
    return {"requests": needs | {"cpu": cpus}, "limits": needs}
