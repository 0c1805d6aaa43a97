"""The traffic of any group of adapters, in any part of the log, at any multiple of its rate."""

import math
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import Profile, StepShape, slot_rank
from loratwin.core.traces.log import TrafficLog
from loratwin.core.workload import BASE_MODEL, Requests
from loratwin.core.workload.prefixes import (
    has_distinct_prefixes,
    reusable_tokens,
    with_system_prompts,
)
from loratwin.core.workload.requests import BATCH_REQUESTS
from loratwin.plan.growth import FURTHEST_S, Conversations, landing_times_s, reach_of
from loratwin.plan.shares import GOLDEN_SHARE, AdapterShare, Group
from loratwin.plan.tenants import classes_of

DEFAULT_STRETCH_S = 600.0
# A shorter log shows a burst and no rate, so it says nothing about steady work.
LEAST_STEADY_S = 10.0
_BINS_PER_STRETCH = 10
# Each copy and each draw reads the same random numbers, from this much further on.
_COPY_STRIDE, _DRAW_STRIDE, _OFFSETS = 1009, 104_729, 2**20


class Peak(NamedTuple):
    """The stretch in which a group has the most work: its busiest."""

    start_s: float
    length_s: float
    work: float  # GPU time that its tokens take, as a share of its length: no GPU can do over 1
    requests: float


class Demand:
    """Adapters are numbered by their traffic here, so nothing that follows depends on a name.

    A request's `place` is its position when the log is sorted by adapter and then by time.
    """

    def __init__(
        self, log: TrafficLog, profile: Profile, stretch_s: float, is_numbered: bool = False
    ) -> None:
        self.log = log = log if is_numbered else log.numbered_by_traffic()
        self.stretch_s = log.span_s if log.is_drawn else min(stretch_s, log.span_s)
        requests, self._count = log.requests, len(log.requests.adapter)
        # NumPy sorts 16-bit numbers by radix, which is several times as fast.
        self._rows = np.argsort(requests.adapter.astype(np.int16), kind="stable").astype(np.int32)
        counts = log.request_counts()
        self._keys = np.repeat(np.arange(len(counts)) * self._count, counts) + self._rows
        self._ranks, self.classes = [0, *log.ranks.tolist()], classes_of(counts)

        uncached = requests if profile.engine.prefix_caching else requests.with_prefixes(None)
        work_s = least_work_s(uncached, profile)
        self._sizes = (np.bincount(requests.adapter + 1, work_s, len(counts)) / log.span_s).tolist()
        # A cell is one adapter's requests in one bin of time.
        self._bin_s = self.stretch_s / _BINS_PER_STRETCH
        self._bins = int(log.span_s / self._bin_s) + 2
        cells = (requests.adapter + 1) * np.int64(self._bins)
        cells = (cells + (requests.arrival_s / self._bin_s).astype(np.int32))[self._rows]
        firsts = np.flatnonzero(np.diff(cells, prepend=-1))
        self._cells = cells[firsts]
        self._cell_sums = (
            np.add.reduceat(work_s[self._rows], firsts),
            np.diff(firsts, append=len(cells)),
        )

        self.everything: Group = tuple(map(AdapterShare, range(-(counts[0] > 0), len(log.names))))
        self.peak = lru_cache(4096)(self.peak)  # type: ignore[method-assign]
        self._landings_s = cache(self._landings_s)  # type: ignore[method-assign]

    def size(self, *shares: AdapterShare) -> float:
        """Their mean work over the whole log, by which shares are ordered and dealt."""
        return sum(share.weight * self._sizes[share.adapter + 1] for share in shares)

    def rank(self, share: AdapterShare) -> int:
        return self._ranks[share.adapter + 1]

    def name(self, share: AdapterShare) -> str:
        return "the base model" if share.adapter == BASE_MODEL else self.log.names[share.adapter]

    def max_rank(self, group: Group) -> int:
        return slot_rank(max(1, *map(self.rank, group)))

    def adapters(self, group: Group) -> NDArray[np.int32]:
        return np.array([each.adapter for each in group if each.adapter != BASE_MODEL], np.int32)

    def longest_tokens(self, group: Group) -> int:
        return max(self._longest_tokens[share.adapter + 1] * (share.weight > 0) for share in group)

    def busiest_first(self) -> list[AdapterShare]:
        return sorted(self.everything, key=self.size, reverse=True)

    def lower_bound(self, load: float) -> int:
        """The servers that the tokens alone would keep busy, were slots and latency free."""
        return max(1, math.ceil(self.peak(self.everything).work * load))

    def peak(self, group: Group) -> Peak:
        work_s, counts = self._in_bins(group)
        in_stretch = np.convolve(work_s, np.ones(_BINS_PER_STRETCH), "valid")
        last_start = (self.log.span_s - self.stretch_s) / self._bin_s
        start = int(in_stretch[: math.ceil(last_start) + 1].argmax())
        work = in_stretch[start] / self.stretch_s * (self.log.span_s >= LEAST_STEADY_S)
        count = counts[start : start + _BINS_PER_STRETCH].sum()
        return Peak(min(start, last_start) * self._bin_s, self.stretch_s, float(work), float(count))

    def requests(
        self,
        group: Group,
        start_s: float = 0.0,
        end_s: float = math.inf,
        load: float = 1.0,
        draw: int = 0,
        laps: int = 1,
    ) -> Requests:
        """Those that arrive from `start_s` to `end_s`, if there is `load` times the traffic.

        Each `draw` routes the requests of split adapters afresh. If the log was drawn from rates,
        all but the first also draw new arrivals. Odd draws have the log's other reading, if any.
        With `laps`, they come several times in a row.
        """
        log, copies = self.log, math.ceil(load)
        around = log.requests.arrival_s.searchsorted([start_s - FURTHEST_S, end_s + FURTHEST_S])
        ranges = self._places_of(group, *around)
        each = [self._copy(group, *ranges, load, copy, draw) for copy in range(copies)]
        rows, arrival_s = map(np.concatenate, zip(*each, strict=True))
        order = np.argsort(arrival_s, kind="stable")
        order = order[slice(*arrival_s[order].searchsorted([start_s, end_s]))]
        rows, arrival_s = np.tile(rows[order], laps), arrival_s[order]
        if draw and log.is_drawn:
            arrival_s = np.sort(np.random.default_rng(draw).random(len(order)))
            arrival_s = start_s + arrival_s * (min(end_s, log.span_s) - start_s)
        lap = np.arange(laps)[:, None]
        requests = log.requests.take(rows)._replace(
            arrival_s=(arrival_s + lap * log.span_s).ravel()
        )
        if draw % 2 and log.system_prompt_tokens is not None:
            return with_system_prompts(requests.with_prefixes(None), log.system_prompt_tokens[rows])
        if requests.prefixes is None or self._conversations is None:
            return requests
        copy = np.repeat(range(copies), [len(own) for own, _ in each])[order] + lap * copies
        return requests.with_prefixes(
            self._conversations.of_copies(requests.prefixes, copy.ravel())
        )

    def _copy(
        self, group: Group, first: NDArray, last: NDArray, load: float, copy: int, draw: int
    ) -> tuple[NDArray, NDArray]:
        """The rows and times of one copy of the traffic. Copy 0 is the log itself."""
        is_whole = np.array([share.weight == 1 for share in group])
        parts = [_ranges(first[is_whole], last[is_whole])]
        for member in np.flatnonzero(~is_whole):
            chances = self._chances_of(copy, draw + 1)[first[member] : last[member]]
            is_own = (chances >= group[member].start) & (chances < group[member].end)
            parts.append(first[member] + np.flatnonzero(is_own))
        places = np.concatenate(parts)
        if load < copy + 1:
            places = places[self._levels[places] < load - copy]
        if copy:
            return self._rows[places], self._landings_s(copy)[places]
        rows = np.sort(self._rows[places])
        return rows, self.log.requests.arrival_s[rows]

    def _landings_s(self, copy: int) -> NDArray:
        """When that copy of each place's request arrives."""
        low, high, times_s = self._reach
        share, row = np.modf(
            low + (high - low) * self._chances_of(copy, 0)[self._leaders].astype(float)
        )
        earlier_s, later_s = times_s[row.astype(np.intp)], times_s[1:][row.astype(np.intp)]
        return earlier_s + share * (later_s - earlier_s)

    def _in_bins(self, group: Group) -> list[NDArray]:
        """The group's work in seconds, and its requests."""
        keys = np.array([share.adapter + 1 for share in group]) * self._bins
        first, last = (self._cells.searchsorted(each) for each in (keys, keys + self._bins))
        cells, weights = _ranges(first, last), np.repeat([s.weight for s in group], last - first)
        bins = self._cells[cells] % self._bins
        return [np.bincount(bins, sums[cells] * weights, self._bins) for sums in self._cell_sums]

    def _places_of(self, group: Group, first_row: int, end_row: int) -> tuple[NDArray, NDArray]:
        keys = np.array([share.adapter + 1 for share in group]) * self._count
        return self._keys.searchsorted(keys + first_row), self._keys.searchsorted(keys + end_row)

    def _chances_of(self, copy: int, draw: int) -> NDArray[np.float32]:
        return self._chances[(copy * _COPY_STRIDE + draw * _DRAW_STRIDE) % _OFFSETS :]

    @cached_property
    def _longest_tokens(self) -> list[int]:
        requests, longest = self.log.requests, np.zeros(len(self._ranks), np.int32)
        np.maximum.at(
            longest, requests.adapter + 1, requests.prompt_tokens + requests.output_tokens
        )
        return longest.tolist()

    @cached_property
    def _chances(self) -> NDArray[np.float32]:
        return np.random.default_rng(0).random(self._count + _OFFSETS, np.float32)

    @cached_property
    def _leaders(self) -> NDArray | slice:
        """The turns of a conversation are copied together, as its first is."""
        chats = self._conversations
        return slice(self._count) if chats is None else chats.first_row[self._rows]

    @cached_property
    def _levels(self) -> NDArray[np.float32]:
        """A part of a copy takes the places under its level, which is evenly from each adapter."""
        turns = np.arange(self._count)[self._leaders] * GOLDEN_SHARE
        return (turns - np.floor(turns)).astype(np.float32)

    @cached_property
    def _reach(self) -> tuple[NDArray, NDArray, NDArray]:
        arrival_s = self.log.requests.arrival_s
        rows = reach_of(arrival_s, self.log.requests.adapter[self._rows], self._rows)
        return *rows, landing_times_s(arrival_s, self.log.span_s)

    @cached_property
    def _conversations(self) -> Conversations | None:
        prefixes, are_distinct = (
            self.log.requests.prefixes,
            has_distinct_prefixes(self.log.requests),
        )
        return Conversations(prefixes) if prefixes and are_distinct else None


def _ranges(first: NDArray, last: NDArray) -> NDArray:
    """The concatenation of `range(first[i], last[i])`."""
    counts = last - first
    return np.repeat(last - counts.cumsum(), counts) + np.arange(counts.sum())


def least_work_s(requests: Requests, profile: Profile) -> NDArray:
    """The GPU time that each request takes however it is batched."""
    reusable, work_s = reusable_tokens(requests), np.empty(len(requests.adapter))
    for start in range(0, len(work_s), BATCH_REQUESTS):  # in batches, to bound the memory
        rows = slice(start, start + BATCH_REQUESTS)
        work_s[rows] = _least_ms(requests.take(rows), reusable[rows], profile) / 1e3
    return work_s


def _least_ms(requests: Requests, cached_tokens: NDArray, profile: Profile) -> NDArray:
    prompt, decodes = requests.prompt_tokens, requests.output_tokens - 1.0
    shape = StepShape(
        slots=requests.adapter != BASE_MODEL,
        max_rank=0,
        decode_tokens=decodes,
        prefill_tokens=prompt - cached_tokens,
        context_tokens=decodes * (prompt + decodes / 2) / (1 + profile.draft_tokens),
        prefill_pairs=profile.prompt_pairs(prompt) - profile.prompt_pairs(cached_tokens),
    )
    return profile.least_ms(shape)
