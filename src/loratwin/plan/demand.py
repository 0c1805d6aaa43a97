"""The traffic of any group of adapters, in its peak window, as the twin replays it."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.profile import Profile, StepShape
from loratwin.traces.log import TrafficLog
from loratwin.workload import BASE_MODEL, Replay, Requests
from loratwin.workload.prefixes import has_distinct_prefixes, joined_laps, reusable_tokens
from loratwin.workload.requests import BATCH_REQUESTS

DEFAULT_WINDOW_S = 600.0
_BINS_PER_WINDOW = 10
# A window is replayed in laps for at least this long, so that a growing queue shows.
_REPLAY_S = 1000.0
# A lap holds no more requests, and a replay twice as many, so that a run's memory is bounded.
MAX_LAP_REQUESTS = 2_000_000
# A part of the whole log stays under that, although a share of its requests is drawn at random.
_PART_SHARE = 0.95
# From this many requests on, a share of them is drawn without a random number for each.
_SPARSE_FROM_REQUESTS = 500_000


class AdapterShare(NamedTuple):
    """A share of one adapter's requests. The base model's count as adapter -1."""

    adapter: int
    weight: float = 1.0


Group = tuple[AdapterShare, ...]


def group_of(shares: Iterable[AdapterShare]) -> Group:
    """One share for each adapter, in order, so that equal groups compare equal."""
    weights: dict[int, float] = {}
    for adapter, weight in shares:
        weights[adapter] = weights.get(adapter, 0) + weight
    return tuple(AdapterShare(adapter, round(weights[adapter], 9)) for adapter in sorted(weights))


class PeakWindow(NamedTuple):
    """The part of the log in which a group has the most work: the docs' "busiest stretch"."""

    start_s: float
    length_s: float
    # GPU time that its tokens take, as a share of its length: no GPU can do over 1.
    work: float


class Demand:
    def __init__(self, log: TrafficLog, profile: Profile, window_s: float) -> None:
        self.log = log
        requests = log.requests
        if not profile.engine.prefix_caching:
            requests = requests.with_prefixes(None)
        self._logged = requests
        self._is_one_window = log.is_drawn or log.span_s <= window_s
        self.window_s = log.span_s if self._is_one_window else window_s
        self._bins_per_window = 1 if self._is_one_window else _BINS_PER_WINDOW
        self._bin_s = self.window_s / self._bins_per_window
        self._bins = math.ceil(log.span_s / self._bin_s - 1e-9)

        # Rows by adapter and then by time, so that any group's window is a few slices.
        self._rows = np.argsort(requests.adapter, kind="stable").astype(np.int32)
        keys = (requests.adapter[self._rows].astype(np.int64) - BASE_MODEL) * self._bins
        keys += np.minimum(requests.arrival_s[self._rows] // self._bin_s, self._bins - 1).astype(
            int
        )
        first_rows = np.flatnonzero(np.diff(keys, prepend=-1))
        self._cell_keys, self._cell_rows = keys[first_rows], np.append(first_rows, len(keys))
        del keys
        work_s = _least_work_s(requests, profile)
        self._cell_work_s = np.add.reduceat(work_s[self._rows], first_rows)
        del work_s, first_rows

        has_base = bool((requests.adapter == BASE_MODEL).any())
        self.everything: Group = tuple(AdapterShare(a) for a in range(-has_base, len(log.names)))
        self.peak = self.peak_window(self.everything)
        self._mean_work = (
            np.bincount(self._cell_keys // self._bins, self._cell_work_s, len(log.names) + 1)
            / log.span_s
        )

    def size(self, share: AdapterShare) -> float:
        """Its mean work over the whole log, by which shares are ordered and dealt."""
        return share.weight * self._mean_work[share.adapter - BASE_MODEL]

    def rank(self, share: AdapterShare) -> int:
        return 0 if share.adapter == BASE_MODEL else int(self.log.ranks[share.adapter])

    def name(self, share: AdapterShare) -> str:
        return "the base model" if share.adapter == BASE_MODEL else self.log.names[share.adapter]

    def peak_window(self, group: Group) -> PeakWindow:
        first, last = self._cells(group, 0, self._bins)
        cells = _ranges(first, last)
        weights = np.repeat([share.weight for share in group], last - first)
        work_s = np.bincount(
            self._cell_keys[cells] % self._bins, self._cell_work_s[cells] * weights, self._bins
        )
        window_work_s = np.convolve(work_s, np.ones(self._bins_per_window), "valid")
        start = int(window_work_s.argmax())
        return PeakWindow(start * self._bin_s, self.window_s, window_work_s[start] / self.window_s)

    def requests(self, group: Group, window: PeakWindow, seed: int | list[int]) -> Requests:
        """One lap from time zero, by adapter, with adapters numbered within the group.

        Seed 0 is the log as it was. Any other deals each adapter's lengths afresh to its arrivals,
        unless that would tear conversations apart.
        """
        generator = np.random.Generator(np.random.SFC64(seed))
        start = round(window.start_s / self._bin_s)
        end = min(self._bins, start + round(window.length_s / self._bin_s))
        first, last = self._cells(group, start, end)
        first, last = self._cell_rows[first], self._cell_rows[last]
        places, member = _sample(first, last, np.array([p.weight for p in group]), generator)
        rows = length_rows = self._rows[places]
        del places
        if seed != 0 and not has_distinct_prefixes(self._logged):
            picks = (generator.random(len(rows)) * (last - first)[member]).astype(int)
            length_rows = self._rows[first[member] + picks]
        logged = self._logged
        if seed != 0 and self.log.is_drawn:
            arrival_s = generator.random(len(rows)) * window.length_s
        else:
            arrival_s = np.maximum(logged.arrival_s[rows] - window.start_s, 0)
        adapter = member - np.int32(group[0].adapter == BASE_MODEL)
        return logged.take(length_rows)._replace(arrival_s=arrival_s, adapter=adapter)

    def replay(self, group: Group, load: float, seed: int) -> Replay:
        """The group's peak window, lap after lap, with time compressed by `load`."""
        window = self.peak_window(group)
        pair, lengths_s = zip(
            *(
                _densest_part(self.requests(group, window, seed and [seed, lap]), window.length_s)
                for lap in (0, 1)
            ),
            strict=True,
        )
        lap_s = max(lengths_s) / load
        most_pairs = min(500, MAX_LAP_REQUESTS // max(1, *(len(lap.adapter) for lap in pair)))
        laps = [
            pair[lap % 2]._replace(arrival_s=pair[lap % 2].arrival_s / load + lap * lap_s)
            for lap in range(2 * min(most_pairs, math.ceil(_REPLAY_S / lap_s / 2)))
        ]
        return Replay.of(joined_laps(laps), self.ranks(group))

    def whole_log(self, group: Group, load: float) -> Iterator[Replay]:
        """The group's requests as logged, with time compressed by `load`.

        A long log comes in parts, which are cut between windows.
        """
        first, last = self._cells(group, 0, self._bins)
        cells = _ranges(first, last)
        counts = self._cell_rows[cells + 1] - self._cell_rows[cells]
        weights = np.repeat([share.weight for share in group], last - first)
        windows = self._cell_keys[cells] % self._bins // self._bins_per_window
        totals = np.cumsum([0, *np.bincount(windows, counts * weights)])
        end = 0
        while (start := end) < len(totals) - 1:
            fitting = int(totals.searchsorted(totals[start] + _PART_SHARE * MAX_LAP_REQUESTS))
            end = max(start + 1, fitting - 1)
            part = PeakWindow(start * self.window_s, (end - start) * self.window_s, work=0)
            requests, _ = _densest_part(self.requests(group, part, seed=0), part.length_s)
            if len(requests.arrival_s):
                compressed = requests._replace(arrival_s=requests.arrival_s / load)
                yield Replay.of(compressed, self.ranks(group))

    def ranks(self, group: Group) -> NDArray[np.int32]:
        return self.log.ranks[[adapter for adapter, _ in group if adapter != BASE_MODEL]]

    def _cells(self, group: Group, first_bin: int, end_bin: int) -> tuple[NDArray, NDArray]:
        keys = (np.array([share.adapter for share in group]) - BASE_MODEL) * self._bins
        find = self._cell_keys.searchsorted
        return find(keys + first_bin), find(keys + end_bin)


def _sample(
    first: NDArray, last: NDArray, weights: NDArray, generator: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """A random share `weights[i]` of each `range(first[i], last[i])`, and the `i` of each pick."""
    members, counts = np.arange(len(weights), dtype=np.int32), last - first
    if weights.min() >= 1:
        return _ranges(first, last), np.repeat(members, counts)
    if counts.sum() < _SPARSE_FROM_REQUESTS:
        member = np.repeat(members, counts)
        kept = generator.random(len(member)) < weights[member]
        return _ranges(first, last)[kept], member[kept]
    sizes = generator.binomial(counts, np.minimum(weights, 1))
    picks = [
        start + np.sort(generator.choice(count, size, replace=False, shuffle=False))
        for start, count, size in zip(first, counts, sizes, strict=True)
    ]
    return np.concatenate(picks), np.repeat(members, sizes)


def _densest_part(lap: Requests, length_s: float) -> tuple[Requests, float]:
    """The lap and its length; or, if it is too big, the requests that come closest together."""
    if len(lap.arrival_s) <= MAX_LAP_REQUESTS:
        return lap, length_s
    order = np.argsort(lap.arrival_s, kind="stable")
    arrival_s = lap.arrival_s[order]
    spans_s = arrival_s[MAX_LAP_REQUESTS:] - arrival_s[:-MAX_LAP_REQUESTS]
    start = int(spans_s.argmin())
    part = lap.take(order[start : start + MAX_LAP_REQUESTS])
    return part._replace(arrival_s=part.arrival_s - arrival_s[start]), max(spans_s[start], 1e-3)


def _ranges(first: NDArray, last: NDArray) -> NDArray:
    """The concatenation of `range(first[i], last[i])`."""
    counts = last - first
    return np.repeat(last - counts.cumsum(), counts) + np.arange(counts.sum())


def _least_work_s(requests: Requests, profile: Profile) -> NDArray:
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
