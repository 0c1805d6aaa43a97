"""Which requests each server gets: shares of adapters, and groups of those."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

# Its multiples, less their whole parts, cover 0 to 1 more evenly than those of any other number.
GOLDEN_SHARE = 0.6180339887
_DIGITS = 12


class AdapterShare(NamedTuple):
    """A share of one adapter's requests. The base model's count as adapter -1.

    Each request draws a number from 0 to 1, and goes to the share whose interval holds it. So the
    shares of an adapter divide its requests as a router would, and none is lost or sent twice.
    """

    adapter: int
    weight: float = 1.0
    start: float = 0.0

    @property
    def end(self) -> float:
        return round(self.start + self.weight, _DIGITS)

    def pieces(self, count: int) -> list["AdapterShare"]:
        weight = self.weight / count
        return [AdapterShare(self.adapter, weight, self.start + i * weight) for i in range(count)]


Group = tuple[AdapterShare, ...]
Placement = list[Group]  # a group for each server


def group_of(shares: Iterable[AdapterShare]) -> Group:
    """One share for each adapter, in order, so that equal groups compare equal."""
    merged: dict[int, AdapterShare] = {}
    for share in sorted(shares):
        if other := merged.get(share.adapter):
            share = AdapterShare(
                share.adapter, other.weight + share.weight, min(other.start, share.start)
            )
        merged[share.adapter] = share
    return tuple(map(_rounded, merged.values()))


def routed(groups: Iterable[Iterable[AdapterShare]]) -> Placement:
    """With each adapter's weights scaled to a sum of 1, and laid end to end over the servers."""
    placement = list(map(group_of, groups))
    totals: dict[int, float] = defaultdict(float)
    for adapter, weight, _ in (share for group in placement for share in group):
        totals[adapter] += weight
    ends: dict[int, float] = defaultdict(float)

    def laid(share: AdapterShare) -> AdapterShare:
        adapter, total = share.adapter, totals[share.adapter]
        if share.weight == total:
            return AdapterShare(adapter)
        share = _rounded(AdapterShare(adapter, share.weight / total, ends[adapter]))
        ends[adapter] = share.end
        return share

    return [tuple(map(laid, group)) for group in placement]


def evenly_mixed(shares: list[AdapterShare]) -> list[AdapterShare]:
    """Every run of neighbours gets the same mix."""
    return [
        shares[place] for place in sorted(range(len(shares)), key=lambda i: i * GOLDEN_SHARE % 1)
    ]


def dealt_by_size(group: Group, size: Callable[..., float], servers: int) -> Placement:
    """As dLoRA starts: the busiest first, each to the least loaded server, split if too busy."""
    fair_size = size(*group) / servers
    counts = (max(1, math.ceil(size(whole) / fair_size - 1e-9)) for whole in group)
    shares = [piece for pieces in map(AdapterShare.pieces, group, counts) for piece in pieces]
    groups: list[list[AdapterShare]] = [[] for _ in range(servers)]
    loads = [(0.0, 0, server) for server in range(servers)]
    for share in sorted(shares, key=size, reverse=True):
        load, count, server = loads[0]
        groups[server].append(share)
        heapq.heapreplace(loads, (load + size(share), count + 1, server))
    return routed(groups)


def _rounded(share: AdapterShare) -> AdapterShare:
    if share.weight == 1:
        return share
    return AdapterShare(share.adapter, round(share.weight, _DIGITS), round(share.start, _DIGITS))
