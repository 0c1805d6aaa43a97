"""The traffic of any group of adapters, in any window of the log."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import Profile, StepShape
from loratwin.core.traces.log import TrafficLog
from loratwin.core.workload import BASE_MODEL, Requests
from loratwin.core.workload.prefixes import reusable_tokens, with_system_prompts
from loratwin.core.workload.requests import BATCH_REQUESTS
from loratwin.plan.shares import AdapterShare, Group

DEFAULT_WINDOW_S = 600.0
# A shorter log shows a burst and no rate, so it says nothing about steady work.
LEAST_STEADY_S = 10.0
MOST_DRAWS = 8
# One run holds no more requests, so that its memory is bounded.
MAX_RUN_REQUESTS = 2_000_000
_BINS_PER_WINDOW = 10
# A part of the whole log stays under the limit, although a share of its requests is random.
_PART_SHARE = 0.95
# Each draw reads the same random numbers from this much further on.
_DRAW_STRIDE = 1009


class Window(NamedTuple):
    start_s: float
    length_s: float


class PeakWindow(NamedTuple):
    """The part of the log in which a group has the most work: the docs' "busiest stretch"."""

    window: Window
    # GPU time that its tokens take, as a share of its length: no GPU can do over 1.
    work: float
    requests: float


class Demand:
    def __init__(self, log: TrafficLog, profile: Profile, window_s: float) -> None:
        self.log, self.stretch_s = log, window_s
        self._logged = requests = log.requests
        self.has_prefixes = requests.prefixes is not None
        if not profile.engine.prefix_caching:
            requests = requests.with_prefixes(None)
        is_one_window = log.is_drawn or log.span_s <= window_s
        self.window_s = log.span_s if is_one_window else window_s
        self._bins_per_window = 1 if is_one_window else _BINS_PER_WINDOW
        self._bin_s = self.window_s / self._bins_per_window
        self._bins = math.ceil(log.span_s / self._bin_s - 1e-9)
        self.whole = Window(0.0, self._bins * self._bin_s)

        # Rows by adapter and then by time, so that any group's window is a few slices.
        self._rows = np.argsort(_narrow(requests.adapter), kind="stable").astype(np.int32)
        bins = np.minimum(requests.arrival_s / self._bin_s, self._bins - 1).astype(np.int32)
        keys = (requests.adapter[self._rows].astype(np.int64) - BASE_MODEL) * self._bins
        keys += bins[self._rows]
        first_rows = np.flatnonzero(np.diff(keys, prepend=-1))
        self._cell_keys, self._cell_rows = keys[first_rows], np.append(first_rows, len(keys))
        del keys, bins
        work_s = least_work_s(requests, profile)
        self._cell_work_s = np.add.reduceat(work_s[self._rows], first_rows)
        del work_s, first_rows

        has_base = bool((requests.adapter == BASE_MODEL).any())
        self.everything: Group = tuple(AdapterShare(a) for a in range(-has_base, len(log.names)))
        self.peak = self.peak_window(self.everything)
        work_s = np.bincount(self._cell_keys // self._bins, self._cell_work_s, len(log.names) + 1)
        self._mean_work = (work_s / log.span_s).tolist()
        self._ranks = [0, *log.ranks.tolist()]

    def size(self, share: AdapterShare) -> float:
        """Its mean work over the whole log, by which shares are ordered and dealt."""
        return share.weight * self._mean_work[share.adapter - BASE_MODEL]

    def busiest_first(self) -> list[AdapterShare]:
        return sorted(self.everything, key=self.size, reverse=True)

    def rank(self, share: AdapterShare) -> int:
        return self._ranks[share.adapter - BASE_MODEL]

    def name(self, share: AdapterShare) -> str:
        return "the base model" if share.adapter == BASE_MODEL else self.log.names[share.adapter]

    def ranks(self, group: Group) -> NDArray[np.int32]:
        return self.log.ranks[self.numbers(group)[:-1]]

    def numbers(self, group: Group) -> NDArray[np.int32]:
        """The log's number of each adapter of the group. The base model's, -1, is the last."""
        numbers = [share.adapter for share in group if share.adapter != BASE_MODEL]
        return np.array([*numbers, BASE_MODEL], np.int32)

    def peak_window(self, group: Group) -> PeakWindow:
        work_s, counts = self._by_bin(group)
        window_work_s = np.convolve(work_s, np.ones(self._bins_per_window), "valid")
        start = int(window_work_s.argmax())
        work = window_work_s[start] / self.window_s if self.log.span_s >= LEAST_STEADY_S else 0.0
        count = counts[start : start + self._bins_per_window].sum()
        return PeakWindow(Window(start * self._bin_s, self.window_s), float(work), float(count))

    def requests(self, group: Group, window: Window, draw: int = 0) -> Requests:
        """In order, from the window's start, with adapters numbered within the group.

        Each `draw` routes the requests of split adapters afresh. If the log was drawn from rates,
        all but the first also draw new arrivals. Odd draws have the log's other reading, if any.
        """
        start = round(window.start_s / self._bin_s)
        end = min(self._bins, start + round(window.length_s / self._bin_s))
        first, last = (self._cell_rows[cells] for cells in self._cells(group, start, end))
        is_whole = np.array([share.weight == 1 for share in group])
        places = [_ranges(first[is_whole], last[is_whole])]
        for member in np.flatnonzero(~is_whole):
            share = group[member]
            chances = self._chances[draw * _DRAW_STRIDE :][first[member] : last[member]]
            places.append(
                first[member] + np.flatnonzero((chances >= share.start) & (chances < share.end))
            )
        rows = np.sort(self._rows[np.concatenate(places)])
        requests = self._logged.take(rows)
        if draw % 2 and self.log.system_prompt_tokens is not None:
            system_tokens = self.log.system_prompt_tokens[rows]
            requests = with_system_prompts(requests.with_prefixes(None), system_tokens)
        arrival_s = np.maximum(requests.arrival_s - window.start_s, 0)
        if draw and self.log.is_drawn:
            arrival_s = np.sort(np.random.default_rng(draw).random(len(arrival_s)))
            arrival_s *= window.length_s
        numbers = np.empty(len(self._ranks), np.int32)  # the base model's is the last
        numbers[[share.adapter for share in group]] = np.arange(len(group))
        numbers -= group[0].adapter == BASE_MODEL
        return requests._replace(arrival_s=arrival_s, adapter=numbers[requests.adapter])

    def parts(self, group: Group) -> Iterator[Window]:
        """The whole log, cut between windows where one run could not hold the group's requests."""
        if len(self._rows) <= MAX_RUN_REQUESTS:
            yield self.whole
            return
        counts = self._by_bin(group)[1]
        by_window = np.add.reduceat(counts, range(0, self._bins, self._bins_per_window))
        totals, end = np.cumsum([0, *by_window]), 0
        while (start := end) < len(by_window):
            fitting = int(totals.searchsorted(totals[start] + _PART_SHARE * MAX_RUN_REQUESTS))
            end = max(start + 1, fitting - 1)
            yield Window(start * self.window_s, (end - start) * self.window_s)

    @cached_property
    def _chances(self) -> NDArray[np.float32]:
        count = len(self._rows) + MOST_DRAWS * _DRAW_STRIDE
        return np.random.default_rng(0).random(count, np.float32)

    def _by_bin(self, group: Group) -> tuple[NDArray, NDArray]:
        """The group's work in seconds, and its requests."""
        first, last = self._cells(group, 0, self._bins)
        cells = _ranges(first, last)
        weights = np.repeat([share.weight for share in group], last - first)
        bins = self._cell_keys[cells] % self._bins
        counts = self._cell_rows[cells + 1] - self._cell_rows[cells]
        return (
            np.bincount(bins, self._cell_work_s[cells] * weights, self._bins),
            np.bincount(bins, counts * weights, self._bins),
        )

    def _cells(self, group: Group, first_bin: int, end_bin: int) -> tuple[NDArray, NDArray]:
        keys = (np.array([share.adapter for share in group]) - BASE_MODEL) * self._bins
        find = self._cell_keys.searchsorted
        return find(keys + first_bin), find(keys + end_bin)


def _narrow(adapter: NDArray) -> NDArray:
    """NumPy sorts 16-bit numbers by radix, which is several times as fast."""
    return adapter.astype(np.int16) if adapter.max(initial=0) < 2**15 else adapter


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
        context_tokens=decodes * (prompt + decodes / 2),
        prefill_pairs=profile.prompt_pairs(prompt) - profile.prompt_pairs(cached_tokens),
    )
    return profile.least_ms(shape)
