"""The compiled twin of vLLM's V1 scheduler. `step.py` is the place to start reading."""

from loratwin.twin.outcome import SERVED_SHARE, Latency, Outcome
from loratwin.twin.server import ServerConfig
from loratwin.twin.simulation import compile_now, simulate, simulate_scenario

__all__ = [
    "SERVED_SHARE",
    "Latency",
    "Outcome",
    "ServerConfig",
    "compile_now",
    "simulate",
    "simulate_scenario",
]
