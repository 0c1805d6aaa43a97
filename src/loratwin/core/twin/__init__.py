"""The compiled twin of vLLM's V1 engine. `replica.py` is the place to start reading."""

from loratwin.core.twin.latency import Latency
from loratwin.core.twin.outcome import SERVED_SHARE, Outcome
from loratwin.core.twin.server import ServerConfig
from loratwin.core.twin.simulation import compile_now, simulate, simulate_fleet, simulate_scenario

__all__ = [
    "SERVED_SHARE",
    "Latency",
    "Outcome",
    "ServerConfig",
    "compile_now",
    "simulate",
    "simulate_fleet",
    "simulate_scenario",
]
