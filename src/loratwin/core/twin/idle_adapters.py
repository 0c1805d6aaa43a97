"""The idle adapters of each cache, from the longest idle on.

Each cache keeps them in a ring, whose anchor is a spare record after the real adapters.
"""

from loratwin.core.compiled import inlined
from loratwin.core.twin.state import Replica

GPU, CPU, DISK = 0, 1, 2
ANCHORS = 2


@inlined
def anchor_of(replica: Replica, tier: int) -> int:
    return len(replica.adapters) - ANCHORS + tier


@inlined
def longest_idle(replica: Replica, tier: int) -> int:
    """The ring's anchor, if it is empty."""
    return replica.adapters[anchor_of(replica, tier)].newer


@inlined
def append(replica: Replica, number: int, tier: int) -> None:
    adapters, anchor = replica.adapters, anchor_of(replica, tier)
    adapter = adapters[number]
    adapter.tier, adapter.older, adapter.newer = tier, adapters[anchor].older, anchor
    adapters[adapter.older].newer = number
    adapters[anchor].older = number


@inlined
def unlink(replica: Replica, number: int) -> None:
    adapter = replica.adapters[number]
    replica.adapters[adapter.older].newer = adapter.newer
    replica.adapters[adapter.newer].older = adapter.older


@inlined
def move_to_cpu(replica: Replica, number: int) -> None:
    unlink(replica, number)
    append(replica, number, CPU)
    replica.scheduler.adapters_on_gpu -= 1
