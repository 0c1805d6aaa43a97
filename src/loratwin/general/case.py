from loratwin.core.search.steady_state import Case

__all__ = ["Case"]
