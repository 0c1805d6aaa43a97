"""A calibrated digital twin of vLLM's multi-LoRA serving. `docs/api.md` describes these names."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `loratwin --help` does not wait for numba.
_HOMES = {
    "InputError": "errors",
    "Lengths": "workload",
    "Replay": "workload",
    "Scenario": "workload",
    "ShareGptShape": "workload",
    "Workload": "workload",
    "Profile": "profile",
    "load_profile": "profile",
    "estimate_profile": "estimate",
    "Outcome": "twin",
    "ServerConfig": "twin",
    "mechanism": "twin.mechanisms.catalogue",
    "simulate": "twin",
    "simulate_fleet": "twin",
    "router": "twin.routers",
    "simulate_scenario": "twin",
    "Slo": "search",
    "best_cell": "search",
    "read_traffic": "traces",
    "Plan": "plan",
    "load_plan": "plan",
    "make_plan": "plan",
    "save_plan": "plan.save",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loratwin' has no attribute {name!r}")
    return getattr(import_module(f"loratwin.{_HOMES[name]}"), name)
