"""A calibrated digital twin of vLLM's multi-LoRA serving. `docs/api.md` describes these names."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `loratwin --help` does not wait for numba.
_HOMES = {
    "InputError": "core.errors",
    "Lengths": "core.workload",
    "Replay": "core.workload",
    "Scenario": "core.workload",
    "ShareGptShape": "core.workload",
    "Workload": "core.workload",
    "Profile": "core.profile",
    "load_profile": "core.profile",
    "estimate_profile": "core.estimate",
    "Outcome": "core.twin",
    "ServerConfig": "core.twin",
    "mechanism": "core.twin.mechanisms.catalogue",
    "admission_policy": "core.twin.mechanisms.policy",
    "eviction_policy": "core.twin.mechanisms.policy",
    "simulate": "core.twin",
    "simulate_fleet": "core.twin",
    "router": "core.twin.routers",
    "simulate_scenario": "core.twin",
    "Slo": "core.search",
    "best_cell": "core.search.optimum",
    "read_traffic": "core.traces",
    "Plan": "plan",
    "load_plan": "plan",
    "make_plan": "plan",
    "save_plan": "plan.save",
    "Finding": "paper.studies.study",
    "WORKFLOW": "paper.pipeline.project",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loratwin' has no attribute {name!r}")
    return getattr(import_module(f"loratwin.{_HOMES[name]}"), name)
