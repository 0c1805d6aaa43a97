"""Adapters, arrivals and lengths: the traffic that a server is given."""

from loratwin.workload.lengths import Lengths, ShareGptShape
from loratwin.workload.replay import Replay
from loratwin.workload.requests import BASE_MODEL, Requests
from loratwin.workload.scenario import Scenario
from loratwin.workload.synthetic import Workload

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
