"""LiteLLM on Kubernetes, as the one address of a placement."""

import hashlib
from collections.abc import Sequence

from loratwin.plan.deploy import objects
from loratwin.plan.deploy.routing import ROUTER_SETTINGS, litellm_entries
from loratwin.plan.deploy.yaml_text import Quoted, yaml_text
from loratwin.plan.serve_flags import FIRST_PORT
from loratwin.plan.stored import Detour, Plan
from loratwin.plan.warnings import unknown_to_litellm

LITELLM_VERSION = "1.108.22"
# kubectl apply keeps a copy of each object in an annotation, which holds 256 KiB.
_PART_BYTES, _ENTRY_BYTES = 200_000, 300
_REQUESTS_PER_S_EACH = 25  # assumed, for streamed answers


def has_router(plan: Plan) -> bool:
    """A pool's own Service will do, unless its requests need their priorities."""
    is_needed = plan.layout == "placement" or plan.gpus[0].by_priority
    return is_needed and not unknown_to_litellm(adapter.name for adapter in plan.adapters)


def router_name(plan: Plan) -> str:
    return f"{plan.name}-router"


def router_objects(plan: Plan, detours: Sequence[Detour] = ()) -> list[dict]:
    name, files = router_name(plan), _config_files(plan, detours)
    maps = [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": objects.metadata(plan, f"{name}-{number}", name),
            "data": {file: text},
        }
        for number, (file, text) in enumerate(files.items())
    ]
    # LiteLLM reads its config only as it starts, so another config must give other pods.
    digest = hashlib.sha256("".join(files.values()).encode()).hexdigest()[:16]
    container = {
        "name": "litellm",
        "image": f"litellm/litellm:v{LITELLM_VERSION}",
        "args": ["--config", "/config/config.yaml", "--port", str(FIRST_PORT)],
        "env": [
            _from_secret("LITELLM_MASTER_KEY", is_optional=False),
            _from_secret("VLLM_API_KEY", is_optional=True),
            {"name": "LITELLM_LOCAL_MODEL_COST_MAP", "value": "True"},
            {"name": "CONFIG_DIGEST", "value": Quoted(digest)},
        ],
        "ports": [{"name": "http", "containerPort": FIRST_PORT}],
        "resources": {"requests": {"cpu": 1, "memory": "2Gi"}},
        "readinessProbe": {"httpGet": {"path": "/health/liveliness", "port": FIRST_PORT}},
        "volumeMounts": [{"name": "config", "mountPath": "/config", "readOnly": True}],
    }
    sources = [{"configMap": {"name": f"{name}-{number}"}} for number in range(len(files))]
    volumes = [{"name": "config", "projected": {"sources": sources}}]
    pod = {"containers": [container], "volumes": volumes}
    replicas = 2 + int(plan.stretch.rate_per_s / _REQUESTS_PER_S_EACH)
    deployment = objects.deployment(plan, name, pod, surges=True, replicas=replicas)
    return [*maps, deployment, objects.service(plan, plan.name, name)]


def _from_secret(key: str, is_optional: bool) -> dict:
    reference = {"name": objects.SECRET, "key": key, "optional": is_optional}
    return {"name": key, "valueFrom": {"secretKeyRef": reference}}


def _config_files(plan: Plan, detours: Sequence[Detour]) -> dict[str, str]:
    def address(number: int, is_stand_in: bool) -> str:
        return f"{objects.server_name(plan, number, is_stand_in)}:{FIRST_PORT}"

    entries = litellm_entries(plan, address, detours)
    longest = max(len(ascii(entry["model_name"])) for entry in entries)
    size = max(1, _PART_BYTES // (_ENTRY_BYTES + 2 * longest))
    first, *more = ({"model_list": entries[n : n + size]} for n in range(0, len(entries), size))
    others = {f"more-{number}.yaml": part for number, part in enumerate(more, 1)}
    main = {"include": list(others)} if others else {}
    configs: dict[str, dict] = {
        "config.yaml": {**main, **first, "router_settings": ROUTER_SETTINGS},
        **others,
    }
    return {file: yaml_text([], config) for file, config in configs.items()}
