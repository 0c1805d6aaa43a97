"""The closed-form model: how many adapters some slots carry, from the server's steady state.

A step of t seconds holds the requests that arrive while one request is served, by Little's law.
The server keeps up if there is a t in which that step is done. Under a latency target, the slots,
the KV cache and the batch must also have room for chance. Under the paper's rule, adapters may
instead take turns at the slots, as in `search/analytic.py`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammainc, gammaincc

from loratwin.core.profile import StepShape
from loratwin.core.search import Slo
from loratwin.core.search.analytic import held_tokens, holding_share
from loratwin.paper.general.case import Case

MOST_ADAPTERS = 4096
_SLOWEST_STEP, _STEP_TIMES = 100, 80  # times the fastest step; and how many are tried
# A normal variable stays under its mean plus this many deviations 99% of the time.
_DEVIATIONS = 2.33
_OVERLAPS = np.geomspace(1e-7, 1e3, 200)


class Features(NamedTuple):
    """Of a server at the formula's number of adapters. None has a unit."""

    has_latency_target: NDArray
    load: NDArray
    busy_adapters: NDArray
    busy_per_slot: NDArray
    slots_per_adapter: NDArray
    slots_kv_share: NDArray
    requests_kv_share: NDArray
    sequences_share: NDArray
    running: NDArray
    slowdown: NDArray
    tpot_use: NDArray
    ttft_use: NDArray
    stay: NDArray
    prefill_share: NDArray
    loading_share: NDArray
    batch_swing: NDArray
    gap_cv: NDArray
    skew: NDArray
    cached_share: NDArray


class _State(NamedTuple):
    """A row for each number of slots, and a column for each step time tried."""

    running: NDArray
    busy: NDArray
    swing: NDArray
    kv_share: NDArray
    cached_tokens: NDArray
    prefill_s: NDArray
    loading_s: NDArray
    keeps_up: NDArray
    has_room: NDArray
    has_slots: NDArray

    def settled(self) -> tuple[NDArray, NDArray]:
        """The server settles at the shortest step that keeps up."""
        return np.arange(len(self.keeps_up)), self.keeps_up.argmax(axis=1)


class Formula:
    """`adapters` has the answer for each of `slots`."""

    def __init__(self, case: Case, slots: ArrayLike) -> None:
        self._case, self.slots = case, np.asarray(slots)
        lengths = case.lengths
        self._rates = np.array(case.scenario.rates_per_s)
        self._prompt, self._output = lengths.prompt_tokens.mean(), lengths.output_tokens.mean()
        self._held = held_tokens(lengths)
        self._pairs = case.profile.prompt_pairs(lengths.prompt_tokens).mean()
        self._kv_tokens = np.array([case.kv_tokens(int(count)) for count in self.slots])[:, None]
        costs = case.profile.server_costs(1, case.rank)
        self._intake_s = costs["intake_s"] + costs["intake_token_s"] * self._prompt
        self._slo = case.criterion if isinstance(case.criterion, Slo) else None
        self._alone_s, self._prefill_s = alone_step_ms(case) / 1e3, longest_prefill_ms(case) / 1e3
        longest_s = self._slo.tpot_ms / 1e3 if self._slo else _SLOWEST_STEP * self._alone_s
        self._step_s = np.geomspace(min(self._alone_s, longest_s), longest_s, _STEP_TIMES)
        self._stay_s = self._output * self._step_s
        overlap = self._rates[:, None] * self._stay_s
        self._is_busy = _chance_of_request(overlap, case.gap_cv)
        self._finds_busy = _chance_of_gap_within(overlap, case.gap_cv)
        # The variance of an adapter's running requests over their mean.
        self._dispersion = 1 + (case.gap_cv**2 - 1) * self._is_busy ** (1 / case.gap_cv**2)
        self.adapters = self._most_adapters(needs_slots=True)

    def features(self) -> Features:
        case, slo, profile = self._case, self._slo, self._case.profile
        adapters = np.maximum(self.adapters, 1)
        state, slots = self._state(adapters), np.minimum(self.slots, adapters)
        steady = _State(
            *(np.broadcast_to(each, state.busy.shape)[state.settled()] for each in state)
        )
        step_s = self._step_s[state.settled()[1]]
        features = Features(
            has_latency_target=np.array(slo is not None),
            load=adapters / np.maximum(self._most_adapters(needs_slots=False), 1),
            busy_adapters=steady.busy,
            busy_per_slot=steady.busy / slots,
            slots_per_adapter=slots / adapters,
            slots_kv_share=1 - self._kv_tokens[:, 0] / profile.memory.kv_tokens_without_slots,
            requests_kv_share=steady.kv_share,
            sequences_share=steady.running / profile.engine.max_sequences,
            running=steady.running,
            slowdown=step_s / self._alone_s,
            tpot_use=1e3 * step_s / slo.tpot_ms if slo else np.array(0),
            ttft_use=np.array(1e3 * self._prefill_s / slo.ttft_ms if slo else 0),
            stay=self._output * step_s / (slo.ttft_ms / 1e3 if slo else case.duration_s),
            prefill_share=np.clip(steady.prefill_s / step_s, 0, 1),
            loading_share=np.clip(steady.loading_s / step_s, 0, 1),
            batch_swing=steady.swing,
            gap_cv=np.array(case.gap_cv),
            skew=self._rates.max() / self._rates.mean(),
            cached_share=steady.cached_tokens / self._prompt,
        )
        return Features(*(np.broadcast_to(each, slots.shape).astype(float) for each in features))

    def _most_adapters(self, needs_slots: bool) -> NDArray:
        most = np.zeros(len(self.slots), int)
        for stride in 2 ** np.arange(MOST_ADAPTERS.bit_length() - 1)[::-1]:
            state = self._state(most + stride)
            fits = state.keeps_up & state.has_room & (state.has_slots | (not needs_slots))
            most += stride * fits[state.settled()]
        return most

    def _state(self, adapters: NDArray) -> _State:
        case, engine, stay_s = self._case, self._case.profile.engine, self._stay_s
        counts, slots = case.counts_by_rate(adapters), np.minimum(self.slots, adapters)[:, None]
        offered_per_s = (counts @ self._rates)[:, None]
        request_shares = counts * self._rates / offered_per_s
        # Under the paper's rule, what still runs at the end counts as not served.
        share = 1.0 if isinstance(case.criterion, Slo) else case.criterion.share
        needed = 1.0 if self._slo else share / np.maximum(1 - stay_s / case.duration_s, 1e-3)
        rate_per_s = needed * offered_per_s
        running, busy = rate_per_s * stay_s, counts @ self._is_busy
        dispersion, is_new = (
            request_shares @ self._dispersion,
            request_shares @ (1 - self._finds_busy),
        )
        # It also lets requests wait so long that the share which it forgives is still open.
        wait_s = 2 * np.maximum((1 - share) * case.duration_s - stay_s, 0)

        block = engine.block_tokens
        prefix = engine.prefix_caching * (case.scenario.shared_prefix_tokens // block * block)
        held = running * (self._held - prefix + block / 2) + np.minimum(busy, slots) * prefix
        cached = np.zeros_like(held)
        if prefix:
            # A freed prefix lasts until newer tokens have filled the rest of the cache.
            written_per_s = rate_per_s * (self._prompt - prefix / 2 + self._output)
            kept_s = stay_s + np.maximum(self._kv_tokens - held, 0) / written_per_s
            kept_s += wait_s * np.maximum(1 - slots / busy, 0)  # a backlog is served in one turn
            hits = _chance_of_gap_within(kept_s[..., None] * self._rates, case.gap_cv)
            cached = prefix * np.einsum("str,sr->st", hits, request_shares)

        # A request meets the mean batch, and also itself and the rest of its burst.
        batch, in_batch = running + dispersion * (self._slo is not None), busy + is_new
        starting = rate_per_s * self._step_s
        decode_s, prefill_s = self._work_s(
            slots, batch, np.minimum(in_batch, slots), starting, cached
        )
        idle = np.maximum(adapters[:, None] - busy, 1e-9)
        is_loaded = is_new * (1 - np.clip((slots - busy) / idle, 0, 1))
        loading_s = starting * is_loaded * case.profile.load.from_cpu_ms(case.rank) / 1e3
        keeps_up = (decode_s + prefill_s + loading_s <= self._step_s) & (needed <= 1)

        most_running, wanted_slots = running, busy
        if self._slo:
            patience = max(self._slo.ttft_ms / 1e3 - self._prefill_s, 0) / stay_s
            most_running = running + _spare(running * dispersion, patience / dispersion)
            wanted_slots = (
                busy + 1 + _spare(counts @ (self._is_busy * (1 - self._is_busy)), patience)
            )
        else:
            # A burst asks for one turn, so count the Poisson rate that is busy as often.
            turns_per_s = -np.log(np.maximum(1 - self._is_busy, 1e-15)) / stay_s
            wanted_slots = counts @ holding_share(turns_per_s, stay_s, wait_s)
        has_room = (
            (held * most_running / running <= self._kv_tokens)
            & (most_running <= engine.max_sequences)
            & (rate_per_s * self._intake_s <= 1)
            & (running + starting * (self._prompt - cached) <= engine.max_batched_tokens)
        )
        has_slots = np.minimum(wanted_slots, adapters[:, None]) <= slots
        swing, kv_share = np.sqrt(dispersion / running), held / self._kv_tokens
        times_s = prefill_s, loading_s
        return _State(
            running, busy, swing, kv_share, cached, *times_s, keeps_up, has_room, has_slots
        )

    def _work_s(
        self, slots: NDArray, batch: NDArray, adapters: NDArray, starting: NDArray, cached: NDArray
    ) -> tuple[NDArray, NDArray]:
        """A step that only decodes, and what prompts add on average. Only some steps have one."""
        profile = self._case.profile
        tokens = starting * (self._prompt - cached)
        pairs = starting * np.maximum(self._pairs - profile.prompt_pairs(cached), 0)
        chunks = np.maximum((self._prompt - cached) / profile.engine.max_batched_tokens + 0.5, 1)
        mixed_share = -np.expm1(-starting * chunks)
        decoding = StepShape(slots, self._case.rank, batch, 0, batch * self._held, adapters)
        mixed = decoding._replace(
            prefill_tokens=tokens / mixed_share, prefill_pairs=pairs / mixed_share
        )
        decode_ms = profile.step_ms(decoding)
        return decode_ms / 1e3, mixed_share * (profile.step_ms(mixed) - decode_ms) / 1e3


def _chance_of_request(overlap: NDArray, gap_cv: float) -> NDArray:
    """That an adapter with gamma gaps gets a request in a span in which it expects `overlap`."""
    shape = gap_cv**-2
    scaled = shape * overlap
    return np.minimum(overlap * gammaincc(shape, scaled) + gammainc(shape + 1, scaled), 1)


def _chance_of_gap_within(overlap: NDArray, gap_cv: float) -> NDArray:
    """The same for the span before one of its requests. A table is far faster than `gammainc`."""
    shape = gap_cv**-2
    return np.interp(overlap, _OVERLAPS, gammainc(shape, shape * _OVERLAPS))


def _spare(variance: NDArray, patience: NDArray) -> NDArray:
    """Room beyond the mean demand, so that 1% of requests wait over `patience` times their stay.

    As in a queue with many servers, a wait is as rare as a normal tail, and lasts an exponential
    time whose rate is the spare room.
    """
    deviation = np.sqrt(variance)
    forgiven = deviation * patience
    return deviation * (np.sqrt(forgiven**2 + _DEVIATIONS**2) - forgiven)


def alone_step_ms(case: Case) -> float:
    """A step that decodes one request."""
    return float(case.profile.step_ms(StepShape(1, case.rank, 1, 0, held_tokens(case.lengths), 1)))


def longest_prefill_ms(case: Case) -> float:
    tokens = int(case.lengths.prompt_tokens.max())
    shape = StepShape(
        1, case.rank, 0, tokens, 0, 1, prefill_pairs=case.profile.prompt_pairs(tokens)
    )
    return float(case.profile.step_ms(shape))


def slot_ladder(case: Case) -> NDArray:
    """Numbers of slots from 1 to the most that start, about a fifth apart."""
    most = min(case.most_slots, MOST_ADAPTERS // 4)
    return np.unique(np.rint(np.geomspace(1, most, 2 + int(np.log(most) / 0.18))).astype(int))
