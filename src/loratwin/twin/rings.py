"""The idle adapters of each cache, from the longest idle on.

Each cache keeps them in a ring, whose anchor is a spare record after the real adapters.
"""

from loratwin.compiled import inlined
from loratwin.twin.state import Engine

GPU, CPU, DISK = 0, 1, 2
ANCHORS = 2


@inlined
def anchor_of(engine: Engine, tier: int) -> int:
    return len(engine.adapters) - ANCHORS + tier


@inlined
def longest_idle(engine: Engine, tier: int) -> int:
    """The ring's anchor, if it is empty."""
    return engine.adapters[anchor_of(engine, tier)].newer


@inlined
def append(engine: Engine, number: int, tier: int) -> None:
    adapters, anchor = engine.adapters, anchor_of(engine, tier)
    adapter = adapters[number]
    adapter.tier, adapter.older, adapter.newer = tier, adapters[anchor].older, anchor
    adapters[adapter.older].newer = number
    adapters[anchor].older = number


@inlined
def unlink(engine: Engine, number: int) -> None:
    adapter = engine.adapters[number]
    engine.adapters[adapter.older].newer = adapter.newer
    engine.adapters[adapter.newer].older = adapter.older


@inlined
def move_to_cpu(engine: Engine, number: int) -> None:
    unlink(engine, number)
    append(engine, number, CPU)
    engine.scheduler.adapters_on_gpu -= 1
    engine.scheduler.idle_blocks -= engine.adapters[number].pool_blocks
