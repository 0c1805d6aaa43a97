"""Placing adapters on the fewest GPUs. `planner.py` is the place to start reading."""

from loratwin.plan.planner import make_plan
from loratwin.plan.stored import Plan, load_plan

__all__ = ["Plan", "load_plan", "make_plan"]
