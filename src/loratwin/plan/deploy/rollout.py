"""`rollout.sh`, which takes a cluster from the earlier plan to this one, step by step."""

import shlex

from loratwin.core.profile import Profile
from loratwin.plan.deploy.kubernetes import server_objects
from loratwin.plan.deploy.objects import server_name
from loratwin.plan.deploy.router_pods import has_router, router_name, router_objects
from loratwin.plan.deploy.script import comments
from loratwin.plan.deploy.yaml_text import yaml_text
from loratwin.plan.stored import Plan, Rollout, Step
from loratwin.plan.wording import rollout_text, step_text


def rollout_script(plan: Plan, rollout: Rollout, profile: Profile) -> str:
    heading = [
        f"From the earlier plan to this one, with kubectl. {rollout_text(plan, rollout)}.",
        "If you edited a copy of kubernetes.yaml, give that as the argument.",
    ]
    lines = ["#!/bin/sh", *comments(heading), "set -eu"]
    lines.append('here=$(dirname "$0")\nmanifests=${1:-$here/kubernetes.yaml}')
    for number, step in enumerate(rollout.steps, 1):
        title = shlex.quote(f"Step {number} of {len(rollout.steps)}: {step_text(plan, step)}")
        lines += ["", f"echo {title}", *_commands(plan, profile, step)]
    lines += ["", 'kubectl apply -f "$manifests"']
    lines += ['kubectl apply -f "$here/keda.yaml"'] * bool(plan.schedule)
    return "\n".join([*lines, ""])


def _commands(plan: Plan, profile: Profile, step: Step) -> list[str]:
    name = server_name(plan, step.server, step.is_stand_in)
    if step.action == "stop":
        return [f"kubectl delete deployment,service {name} --ignore-not-found"]
    own = []
    if step.action == "route" and not has_router(plan):
        return ['printf "Change your own router as plan.json says, and press Enter. "', "read -r _"]
    if step.action == "route":
        name, own = router_name(plan), router_objects(plan, step.detours) if step.detours else []
    elif step.is_stand_in:
        own = server_objects(plan, profile, step.server or 0, is_stand_in=True)
    apply = f'kubectl apply -f "$manifests" -l app={name}'
    if own:  # no line of YAML is ever this word alone
        apply = f"kubectl apply -f - <<'END'\n{yaml_text([], *own)}END"
    return [apply, f"kubectl rollout status deployment/{name}"]
