"""A pool's schedule as KEDA's cron triggers."""

from itertools import groupby

from loratwin.core.units import DAY_S, format_duration
from loratwin.plan.deploy import objects
from loratwin.plan.deploy.yaml_text import Quoted, yaml_text
from loratwin.plan.stored import Plan


def keda_yaml(plan: Plan) -> str:
    """KEDA takes the most replicas that any active trigger asks for."""
    name, counts = objects.server_name(plan, None), plan.servers_by_period
    runs = [list(run) for _, run in groupby(plan.schedule, lambda period: period.replicas)]
    # KEDA wants a trigger even if the replicas never change.
    runs = [run for run in runs if run[0].replicas > min(counts)] or [runs[0][:1]]
    triggers = [
        {
            "type": "cron",
            "metadata": {
                "timezone": "Etc/UTC",
                "start": _daily(run[0].start_s - plan.startup_s),
                "end": _daily(run[-1].start_s + run[-1].length_s),
                "desiredReplicas": Quoted(run[0].replicas),
            },
        }
        for run in runs
    ]
    behavior = {"scaleDown": {"stabilizationWindowSeconds": 0}}  # or each drop comes 5 minutes late
    scaled = {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": objects.metadata(plan, name),
        "spec": {
            "scaleTargetRef": {"name": name},
            "minReplicaCount": min(counts),
            "maxReplicaCount": max(counts),
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
            "triggers": triggers,
        },
    }
    notes = [
        "The schedule, for a cluster with KEDA. Apply it after kubernetes.yaml.",
        f"Replicas are asked for {format_duration(plan.startup_s)} before they must serve.",
    ]
    return yaml_text(notes, scaled)


def _daily(time_s: float) -> Quoted:
    hour, minute = divmod(round(time_s) % DAY_S // 60, 60)
    return Quoted(f"{minute} {hour} * * *")
