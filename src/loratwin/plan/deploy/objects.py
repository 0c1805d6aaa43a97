"""The Kubernetes objects that a plan's servers and its router share."""

from loratwin.plan.serve_flags import FIRST_PORT
from loratwin.plan.stored import Plan

SECRET = "vllm"
PLAN_LABEL = "loratwin/plan"


def server_name(plan: Plan, number: int | None, is_stand_in: bool = False) -> str:
    own = "pool" if plan.layout == "pool" else f"{number}{'-next' * is_stand_in}"
    return f"{plan.name}-{own}"


def metadata(plan: Plan, name: str, app: str | None = None) -> dict:
    return {"name": name, "labels": {"app": app or name, PLAN_LABEL: plan.name}}


def deployment(plan: Plan, name: str, pod: dict, surges: bool, **spec: int) -> dict:
    """A pod that `surges` starts before the one that it replaces stops."""
    # A pod that is told to stop leaves its Service at once, and then finishes its requests.
    pod["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": max(1, plan.drain_s)}}}
    # A Service would otherwise set variables that begin with VLLM_, which vLLM reads as its own.
    pod = {"enableServiceLinks": False, "terminationGracePeriodSeconds": plan.drain_s + 30} | pod
    update = {"maxSurge": int(surges), "maxUnavailable": int(not surges)}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata(plan, name),
        "spec": {
            **spec,
            "strategy": {"type": "RollingUpdate", "rollingUpdate": update},
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
        },
    }


def service(plan: Plan, name: str, app: str | None = None) -> dict:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata(plan, name, app),
        "spec": {"selector": {"app": app or name}, "ports": [{"name": "http", "port": FIRST_PORT}]},
    }
