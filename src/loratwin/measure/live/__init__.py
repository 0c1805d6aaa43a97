"""Measuring a real, unpatched vLLM. `docs/profiling.md` describes what is measured, and how."""

from loratwin.measure.live.gpus import Gpu, visible_gpus
from loratwin.measure.live.host_memory import requested_gib
from loratwin.measure.live.journal import collect
from loratwin.measure.live.models import default_model
from loratwin.measure.live.node_check import report_node
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.start import check_remaining, measure_start
from loratwin.measure.live.start_plan import Start, describe_plan, plan_starts

__all__ = [
    "Gpu",
    "ProfilingSettings",
    "Start",
    "check_remaining",
    "collect",
    "default_model",
    "describe_plan",
    "measure_start",
    "plan_starts",
    "report_node",
    "requested_gib",
    "visible_gpus",
]
