"""Readers of an operator's request logs, rate tables and adapters."""

from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.read import read_traffic
from loratwin.core.traces.summary import describe_traffic

__all__ = ["TrafficLog", "describe_traffic", "read_traffic"]
