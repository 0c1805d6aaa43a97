"""A plan as the files that start its servers and route its requests."""

from loratwin.core.profile import Profile
from loratwin.core.twin.routers import Scorers, Weights, router
from loratwin.plan.deploy.keda import keda_yaml
from loratwin.plan.deploy.kubernetes import gateway_yaml, kubernetes_yaml
from loratwin.plan.deploy.rollout import rollout_script
from loratwin.plan.deploy.routing import litellm_yaml, routing_csv
from loratwin.plan.deploy.script import serve_script
from loratwin.plan.serve_flags import FIRST_PORT, serve_words
from loratwin.plan.stored import Plan
from loratwin.plan.warnings import unknown_to_litellm

__all__ = ["FIRST_PORT", "deploy_files", "routing_csv", "serve_script", "serve_words"]


def deploy_files(plan: Plan, profile: Profile) -> dict[str, str]:
    """The text of each file, by its name."""
    files = {"serve.sh": serve_script(plan, profile), "routing.csv": routing_csv(plan)}
    if not plan.gpus:
        return files
    files["kubernetes.yaml"] = kubernetes_yaml(plan, profile)
    rule = router(plan.router) if plan.layout == "pool" and plan.router else Weights()
    names = (adapter.name for adapter in plan.adapters if plan.layout == "placement")
    # LiteLLM's least-busy counts each adapter's requests apart, so only its weights are the twin's.
    if (isinstance(rule, Weights) or len(plan.gpus) == 1) and not unknown_to_litellm(names):
        files["litellm.yaml"] = litellm_yaml(plan)
    if isinstance(rule, Scorers) and not rule.residency:
        files["gateway.yaml"] = gateway_yaml(plan, rule)
    if plan.schedule:
        files["keda.yaml"] = keda_yaml(plan)
    if plan.rollout:
        files["rollout.sh"] = rollout_script(plan, plan.rollout, profile)
    return files
