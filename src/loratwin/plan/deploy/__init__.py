"""A plan as the files that start its servers and route its requests."""

from loratwin.plan.deploy.flags import FIRST_PORT, serve_words
from loratwin.plan.deploy.kubernetes import gateway_yaml, kubernetes_yaml
from loratwin.plan.deploy.routing import litellm_yaml, routing_csv
from loratwin.plan.deploy.script import serve_script
from loratwin.plan.stored import Plan
from loratwin.profile import Profile
from loratwin.twin.routers import Scorers, router

__all__ = ["FIRST_PORT", "deploy_files", "routing_csv", "serve_script", "serve_words"]


def deploy_files(plan: Plan, profile: Profile) -> dict[str, str]:
    """The text of each file, by its name."""
    files = {"serve.sh": serve_script(plan, profile), "routing.csv": routing_csv(plan)}
    if plan.gpus:
        files["litellm.yaml"] = litellm_yaml(plan)
        files["kubernetes.yaml"] = kubernetes_yaml(plan, profile)
    rule = router(plan.router) if plan.gpus and plan.layout == "pool" and plan.router else None
    if isinstance(rule, Scorers) and not rule.residency:
        files["gateway.yaml"] = gateway_yaml(rule)
    return files
