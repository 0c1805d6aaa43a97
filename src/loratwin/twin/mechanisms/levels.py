"""A request's level under skip-join feedback: 0 is served first."""

import math

from loratwin.compiled import inlined
from loratwin.twin.state import Engine

LOWEST_LEVEL = 12


@inlined
def level_of(engine: Engine, index: int, generated: int) -> int:
    """Each level's quantum is twice the last. A long prompt skips those it would use up."""
    costs = engine.costs
    prefill_s = engine.requests[index].prompt_tokens * costs.prefill_token_s
    quanta = (prefill_s + (generated + 1) * costs.fixed_s) / engine.options.quantum_s
    return 0 if quanta <= 1 else min(LOWEST_LEVEL, math.ceil(math.log2(quanta)))
