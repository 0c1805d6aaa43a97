"""Kubernetes manifests for a plan's servers, and the gateway's config for a pool."""

import math

from loratwin.core.estimate.budget import pinned_gib
from loratwin.core.profile import Profile
from loratwin.core.twin.routers import Scorers
from loratwin.plan.deploy import objects
from loratwin.plan.deploy.router_pods import has_router, router_objects
from loratwin.plan.deploy.script import heading, vllm_release, warm_up_code
from loratwin.plan.deploy.yaml_text import Quoted, yaml_text
from loratwin.plan.serve_flags import FIRST_PORT, server_flags
from loratwin.plan.sizing import PROCESSES_GIB, SHARED_MEMORY_GIB
from loratwin.plan.stored import GpuPlan, Plan

_FILTER = "utilization-detector"
_ADAPTERS = "adapters"  # the volume's claim, and its folder
_CPUS_PER_GPU, _CPUS_PER_SERVER = 1, 3
_LONGEST_PULL_S, _LONGEST_START_S, _WARM_UP_S_EACH, _PROBE_EVERY_S = 1200, 1800, 2, 10


def kubernetes_yaml(plan: Plan, profile: Profile) -> str:
    """Each server of a placement with their router, or a whole pool."""
    numbers = range(len(plan.distinct_gpus))
    documents = [each for number in numbers for each in server_objects(plan, profile, number)]
    notes = [
        f"It needs nodes with {profile.device}: add a nodeSelector if your cluster has others.",
        f"It needs a PersistentVolumeClaim named {_ADAPTERS}, with a folder for each adapter.",
        f"A Secret named {objects.SECRET} may hold HF_TOKEN and VLLM_API_KEY.",
    ]
    if has_router(plan):
        documents += router_objects(plan)
        notes += [
            "That Secret must hold a key of your own in LITELLM_MASTER_KEY, which clients send.",
            f"Every adapter is then at http://{plan.name}:{FIRST_PORT}/v1.",
        ]
    return yaml_text([*heading(plan, profile), *notes], *documents)


def server_objects(
    plan: Plan, profile: Profile, number: int, is_stand_in: bool = False
) -> list[dict]:
    name, gpu = objects.server_name(plan, number, is_stand_in), plan.gpus[number]
    # By default a new pod would start first, for which the plan may have no GPU.
    surges = plan.rollout is not None and any(
        step.action == "replace" and step.server in (None, number) for step in plan.rollout.steps
    )
    spec = {
        "replicas": len(plan.gpus) if plan.layout == "pool" else 1,
        "progressDeadlineSeconds": _LONGEST_PULL_S + _start_allowance_s(gpu),
    }
    pod = _pod(plan, profile, gpu)
    return [objects.deployment(plan, name, pod, surges, **spec), objects.service(plan, name)]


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
        "envFrom": [{"secretRef": {"name": objects.SECRET, "optional": True}}],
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
    return {"containers": [container], "volumes": volumes}


def _resources(plan: Plan, profile: Profile, gpu: GpuPlan) -> dict:
    names, gpus = set(gpu.adapters), plan.gpus_per_server
    ranks = sorted(adapter.rank for adapter in plan.adapters if adapter.name in names)
    ranks = ranks[::-1][: gpu.max_cpu_loras]
    host_gib = math.ceil(pinned_gib(profile, ranks) + gpus * (PROCESSES_GIB + SHARED_MEMORY_GIB))
    needs = {"nvidia.com/gpu": gpus, "memory": f"{host_gib}Gi"}
    cpus = _CPUS_PER_SERVER + _CPUS_PER_GPU * gpus
    return {"requests": needs | {"cpu": cpus}, "limits": needs}
