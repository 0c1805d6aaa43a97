"""Adapters, arrivals and lengths: the traffic that a server is given."""

from loratwin.core.workload.lengths import Lengths, ShareGptShape
from loratwin.core.workload.replay import Replay
from loratwin.core.workload.requests import BASE_MODEL, Requests
from loratwin.core.workload.scenario import Scenario
from loratwin.core.workload.synthetic import Workload

Traffic = Workload | Replay

__all__ = [
    "BASE_MODEL",
    "Lengths",
    "Replay",
    "Requests",
    "Scenario",
    "ShareGptShape",
    "Traffic",
    "Workload",
]
