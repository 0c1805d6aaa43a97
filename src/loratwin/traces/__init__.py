"""Readers of an operator's request logs, rate tables and adapters."""

from loratwin.traces.log import TrafficLog
from loratwin.traces.read import read_traffic
from loratwin.traces.summary import describe_traffic

__all__ = ["TrafficLog", "describe_traffic", "read_traffic"]
