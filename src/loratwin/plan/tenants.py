"""The TTFT target, held for each adapter and for each class of equally busy ones.

vLLM lets busy adapters overtake quiet ones, so a server's p99 can hide tenants that starve. But few
requests say little. So a set of them may have its share late, and as many more as chance explains.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.search.slo import Slo

_DEVIATIONS = 3


class Tail(NamedTuple):
    ttft_ms: float  # of the slowest request beyond those that may be late
    requests: int
    adapters: tuple[int, ...]  # one, or a class


def classes_of(request_counts: list[int]) -> NDArray:
    """Adapters whose requests are within the same power of two."""
    return np.array([count.bit_length() for count in request_counts])


def may_be_late(requests: NDArray, slo: Slo, load: float) -> NDArray:
    """Growth copies an unlucky request too, so the allowance for chance grows with the `load`."""
    share = (1 - slo.attainment) * requests
    return (share + _DEVIATIONS * np.sqrt(share * max(1, load)) + np.ceil(load)).astype(int)


def worst_tail(
    adapter: NDArray, ttft_ms: NDArray, classes: NDArray, slo: Slo, load: float, above_ms: float
) -> Tail | None:
    """If any is above `above_ms`. `classes` has the base model's first, as does every count."""
    slow = np.flatnonzero(ttft_ms > above_ms)
    if len(slow) < 2:
        return None
    slow = slow[np.argsort(-ttft_ms[slow], kind="stable")]
    counts, tails = np.bincount(adapter + 1, minlength=len(classes)), []
    for sets in (np.arange(len(classes)), classes):
        sizes, owners = np.bincount(sets, counts), sets[adapter[slow] + 1]
        order = np.argsort(owners, kind="stable")
        slower_ones = np.arange(len(slow)) - owners[order].searchsorted(owners[order])
        if len(beyond := order[slower_ones == may_be_late(sizes, slo, load)[owners[order]]]):
            owner = owners[beyond.min()]
            members = tuple((np.flatnonzero((sets == owner) & (counts > 0)) - 1).tolist())
            tails.append(Tail(float(ttft_ms[slow[beyond.min()]]), int(sizes[owner]), members))
    return max(tails, default=None)
