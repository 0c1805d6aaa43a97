"""Python environments with vLLM in them, built on first use and cached outside the checkout."""

from loratwin.measure.environments.cache import cache_root
from loratwin.measure.environments.cpu_server import cpu_server_unavailable
from loratwin.measure.environments.recipes import (
    PROFILING_VERSION,
    RECIPES,
    ensure_environment,
    install_gib,
)

__all__ = [
    "PROFILING_VERSION",
    "RECIPES",
    "cache_root",
    "cpu_server_unavailable",
    "ensure_environment",
    "install_gib",
]
