"""The public name of the paper's criterion. See `docs/general.md`."""

from loratwin.core.search import ServedShare

__all__ = ["ServedShare"]
