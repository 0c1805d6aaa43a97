"""More traffic than the log has: copies of its requests, each near the time of its original.

A faster clock would shorten the peaks, and so flatter them.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from loratwin.core.workload.prefixes import STRAND
from loratwin.core.workload.requests import Prefixes

# A copy lands among this many of its adapter's requests on either side, and within this time.
_NEIGHBOURS, FURTHEST_S = 16, 60.0
# Gaps are looked at in blocks. Chance alone gives them a squared variation of 1, and seldom this.
_BLOCK_GAPS, _BURSTY_VARIATION = 128, 1.6
# A prefix is a system prompt, and not a conversation's, if so many prompts part ways at its end.
_FORK_PROMPTS = 8


def reach_of(arrival_s: NDArray, adapter: NDArray, rows: NDArray) -> tuple[NDArray, NDArray]:
    """The rows of the log between which a copy lands, for `rows` sorted by their `adapter`."""
    low, high = (
        arrival_s.searchsorted(arrival_s + shift_s).astype(np.int32)[rows]
        for shift_s in (-FURTHEST_S, FURTHEST_S)
    )
    earlier, later = slice(None, -_NEIGHBOURS), slice(_NEIGHBOURS, None)
    is_same = adapter[earlier] == adapter[later]
    np.maximum(low[later], rows[earlier], out=low[later], where=is_same)
    np.minimum(high[earlier], rows[later], out=high[earlier], where=is_same)
    return low, high


def landing_times_s(arrival_s: NDArray, span_s: float) -> NDArray:
    """Where copies land: as dense as the arrivals, with their bursts but not their chance."""
    times_s = np.append(arrival_s, max(span_s, arrival_s[-1]))
    gaps_s = np.diff(times_s)
    blocks = gaps_s[: len(gaps_s) // _BLOCK_GAPS * _BLOCK_GAPS].reshape(-1, _BLOCK_GAPS)
    means_s = blocks.mean(axis=1, keepdims=True)
    is_steady = blocks.var(axis=1) < _BURSTY_VARIATION * means_s[:, 0] ** 2
    blocks[is_steady] = means_s[is_steady]
    np.cumsum(gaps_s, out=times_s[1:])
    times_s[1:] += times_s[0]
    return times_s


class Conversations:
    """Copies share system prompts with their originals, and have conversations of their own."""

    def __init__(self, prefixes: Prefixes) -> None:
        strand, shared_tokens, self._strands = prefixes
        parent, start_tokens = self._strands["parent"], self._strands["start_tokens"]
        ends = np.append(strand, parent).astype(int) << 32 | np.append(shared_tokens, start_tokens)
        forks, prompts = np.unique(ends, return_counts=True)
        forks = forks[prompts >= _FORK_PROMPTS]
        # How far each strand is common to many conversations.
        self._common_tokens = common = np.zeros(len(parent), np.int32)
        np.maximum.at(common, forks >> 32, forks & 0xFFFFFFFF)
        common[0] = np.iinfo(np.int32).max
        self._is_first = (common > 0) | (start_tokens <= common[parent])

        root = np.where(self._is_first, np.arange(len(parent)), parent)
        while (root[root] != root).any():
            root = root[root]
        _, first, conversation = np.unique(root[strand], return_index=True, return_inverse=True)
        # The row with which each request's conversation begins.
        self.first_row = np.where(
            shared_tokens > common[strand], first[conversation], np.arange(len(strand))
        )
        self._with_copies = lru_cache(2)(self._with_copies)  # type: ignore[method-assign]

    def of_copies(self, prefixes: Prefixes, copy: NDArray) -> Prefixes:
        """`copy` numbers the requests, and is 0 for an original."""
        strand, shared_tokens, _ = prefixes
        own = copy * len(self._strands) * (shared_tokens > self._common_tokens[strand])
        strands = self._with_copies(int(copy.max(initial=0)))
        return Prefixes((strand + own).astype(np.int32), shared_tokens, strands)

    def _with_copies(self, copies: int) -> NDArray:
        count, common = len(self._strands), self._common_tokens
        strands = np.empty((copies + 1, count), STRAND)
        strands[:] = self._strands
        strands["parent"][1:] += count * np.arange(1, copies + 1)[:, None] * ~self._is_first
        forked = np.flatnonzero(common)[1:]
        strands["parent"][1:, forked], strands["start_tokens"][1:, forked] = forked, common[forked]
        return strands.ravel()
