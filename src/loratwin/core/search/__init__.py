"""What a run must achieve, the steady state in closed form, and the search for N and G."""

from loratwin.core.search.criteria import Criterion, ServedShare
from loratwin.core.search.slo import Slo

__all__ = ["Criterion", "ServedShare", "Slo"]
