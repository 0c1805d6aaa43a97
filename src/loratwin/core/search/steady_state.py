"""A server's steady state in closed form, on the twin's own step time.

A step of t seconds holds the requests that arrive while one request is served, by Little's law.
The server keeps up if there is a t in which that step is done. Under a latency target, the slots,
the KV cache and the batch must also have room for chance. Under the paper's rule, requests may
queue instead, and adapters take turns at the slots.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammainc, gammaincc

from loratwin.core.profile import Profile, StepShape, slot_rank
from loratwin.core.search.criteria import ServedShare
from loratwin.core.search.slo import Slo
from loratwin.core.workload import Lengths, Scenario

MOST_ADAPTERS = 4096
# Larger batches add little throughput, and real traffic seldom fills them.
BUSY_BATCH = 256
_SLOWEST_STEP, _STEP_TIMES = 100, 80  # times the fastest step; and how many are tried
# A normal variable stays under its mean plus this many deviations 99% of the time.
_DEVIATIONS = 2.33
_LEAST_WAITING_SHARE = 0.05
_OVERLAPS = np.geomspace(1e-7, 1e3, 200)
# The queues that `SteadyState.estimate` tries, as shares of the run's arrivals.
_QUEUED_SHARES = np.append(0, np.geomspace(1e-6, 0.99, 200))


class MeanRequest:
    """What the mean of some lengths costs a server."""

    def __init__(self, profile: Profile, lengths: Lengths) -> None:
        self._profile = profile
        prompts, outputs = lengths.prompt_tokens, lengths.output_tokens
        self.prompt_tokens, self.output_tokens = prompts.mean(), outputs.mean()
        # The context while it runs. Long answers count more, since they run longer.
        contexts = prompts + outputs / 2
        self.context_tokens = float(np.average(contexts, weights=outputs))
        self.held_tokens = float(np.average(profile.held_tokens(contexts), weights=outputs))
        self.steps = self.output_tokens / profile.tokens_per_step
        self.tokens = self.prompt_tokens + self.output_tokens
        # Offered load counts the output that was asked for, so even a finished request falls short.
        asked_tokens = self.prompt_tokens + self.output_tokens / lengths.generated_share
        self.served_share = self.tokens / asked_tokens
        self._pairs = profile.prompt_pairs(prompts).mean()

    def step_s(
        self, slots: Any, rank: int, running: Any, adapters: Any, starting: Any, cached: Any = 0
    ) -> tuple[Any, Any]:
        """A step that only decodes, and what prompts add on average. Only some steps have one.

        `starting` requests begin in each step, and each finds `cached` tokens of its prompt.
        """
        profile, new_tokens = self._profile, self.prompt_tokens - cached
        pairs = starting * np.maximum(self._pairs - profile.prompt_pairs(cached), 0)
        chunks = np.maximum(new_tokens / profile.engine.max_batched_tokens + 0.5, 1)
        mixed_share = -np.expm1(-starting * chunks)
        tokens = running * profile.checked_tokens
        decoding = StepShape(slots, rank, tokens, 0, running * self.context_tokens, adapters)
        mixed = decoding._replace(
            prefill_tokens=starting * new_tokens / mixed_share, prefill_pairs=pairs / mixed_share
        )
        decode_ms = profile.step_ms(decoding)
        return decode_ms / 1e3, mixed_share * (profile.step_ms(mixed) - decode_ms) / 1e3

    def largest_batch(self) -> float:
        """As many as run at once if the slots take no memory."""
        fitting = self._profile.memory.kv_tokens_without_slots / self.held_tokens
        return max(1.0, min(fitting, self._profile.engine.max_sequences))

    def capacity_per_s(self, slots: float, rank: int) -> float:
        """The requests that a busy server finishes in a second, with every slot in use."""
        running = min(self.largest_batch(), BUSY_BATCH)
        finishing = running / self.steps
        return float(finishing / sum(self.step_s(slots, rank, running, slots, finishing)))


@dataclass(frozen=True)
class Case:
    """A server, a kind of traffic and a criterion: everything but the adapters and the slots."""

    profile: Profile
    scenario: Scenario
    lengths: Lengths  # each prompt includes the scenario's shared prefix
    criterion: Slo | ServedShare
    duration_s: float
    gap_cv: float = 1.0

    @property
    def rank(self) -> int:
        return slot_rank(max(self.scenario.ranks))

    @cached_property
    def most_slots(self) -> int:
        """The most with which the server starts, and holds the longest request."""
        profile = self.profile
        needed = profile.tokens_to_start() + 2 * profile.engine.block_tokens
        slots = int(profile.memory.kv_tokens_without_slots / profile.memory.slot_tokens(self.rank))
        # The allocator's rounding is not monotonic, so neighbours must start too.
        while slots > 0 and self.kv_tokens(slots) < needed * 1.1:
            slots -= 1 + slots // 50
        return slots

    @cached_property
    def request(self) -> MeanRequest:
        return MeanRequest(self.profile, self.lengths)

    @property
    def fastest_step_ms(self) -> float:
        """A step that decodes one request."""
        tokens = self.profile.checked_tokens
        shape = StepShape(1, self.rank, tokens, 0, self.request.context_tokens, 1)
        return float(self.profile.step_ms(shape))

    @property
    def longest_prefill_ms(self) -> float:
        tokens = int(self.lengths.prompt_tokens.max())
        pairs = self.profile.prompt_pairs(tokens)
        shape = StepShape(1, self.rank, 0, tokens, 0, 1, prefill_pairs=pairs)
        return float(self.profile.step_ms(shape))

    def kv_tokens(self, slots: int) -> int:
        return self.profile.kv_tokens(slots, self.rank)

    def with_rates(self, times: float) -> "Case":
        rates_per_s = tuple(times * rate for rate in self.scenario.rates_per_s)
        return replace(self, scenario=replace(self.scenario, rates_per_s=rates_per_s))


class State(NamedTuple):
    """Means over time, each with a value for every number of slots."""

    step_s: NDArray
    prefill_s: NDArray  # of a step, as is the next
    loading_s: NDArray
    served_per_s: NDArray
    running: NDArray
    batch_swing: NDArray  # the standard deviation of `running` over its mean
    busy_adapters: NDArray
    kv_share: NDArray
    cached_tokens: NDArray  # of a prompt
    has_capacity: NDArray
    has_slots: NDArray


class SteadyState:
    """Of `case`, on each of some numbers of slots.

    With `all_wait`, even a request whose adapter holds a slot is taken to wait for a turn. That
    gives fewer adapters under the paper's rule, which suits short and bursty runs better.
    """

    def __init__(self, case: Case, slots: ArrayLike, all_wait: bool = False) -> None:
        self.case, self.slots, self._all_wait = case, np.asarray(slots), all_wait
        self.kv_tokens = np.array([case.kv_tokens(int(count)) for count in self.slots])
        self._rates = np.array(case.scenario.rates_per_s)
        costs = case.profile.server_costs(1, case.rank)
        self._intake_s = costs["intake_s"] + costs["intake_token_s"] * case.request.prompt_tokens
        criterion, fastest_s = case.criterion, case.fastest_step_ms / 1e3
        self.slo = criterion if isinstance(criterion, Slo) else None
        gain = case.profile.tokens_per_step
        longest_s = gain * self.slo.tpot_ms / 1e3 if self.slo else _SLOWEST_STEP * fastest_s
        self._step_s = np.geomspace(min(fastest_s, longest_s), longest_s, _STEP_TIMES)
        self._stay_s = case.request.steps * self._step_s
        if isinstance(criterion, Slo):
            self._forgiven_s: Any = 0.0
            self._patience_s = max(criterion.ttft_ms - case.longest_prefill_ms, 0) / 1e3
        else:
            # The paper's rule forgives a share of the run. What still runs at the end is in it.
            self._forgiven_s = (
                1 - criterion.share / case.request.served_share
            ) * case.duration_s - self._stay_s
        overlap = self._rates[:, None] * self._stay_s
        self._is_busy = _chance_of_request(overlap, case.gap_cv)
        self._finds_busy = _chance_of_gap_within(overlap, case.gap_cv)
        # The variance of an adapter's running requests over their mean.
        self._dispersion = 1 + (case.gap_cv**2 - 1) * self._is_busy ** (1 / case.gap_cv**2)

    def most_adapters(self, needs_slots: bool = True) -> NDArray:
        """That meet the criterion. One bit at a time, so that all the slots share each pass."""
        most = np.zeros(len(self.slots), int)
        for stride in 2 ** np.arange(MOST_ADAPTERS.bit_length() - 1)[::-1]:
            state = self.at(most + stride)
            most += stride * (state.has_capacity & (state.has_slots | (not needs_slots)))
        return most

    def estimate(self, adapters: int) -> tuple[NDArray, NDArray]:
        """Tokens served a second and the wait in seconds, under the paper's rule.

        Requests queue just long enough for the slots and the server to carry the rest.
        """
        case, queued_s = self.case, _QUEUED_SHARES * self.case.duration_s
        state = self.at(np.full(len(self.slots), adapters), queued_s[:, None, None])
        fits = state.has_capacity & state.has_slots
        least = fits.argmax(axis=0), np.arange(len(self.slots))
        finished_share = 1 - case.request.steps * state.step_s[least] / case.duration_s
        served_tok_s = (
            fits[least] * state.served_per_s[least] * finished_share * case.request.tokens
        )
        return served_tok_s, queued_s[least[0]]

    def at(self, adapters: NDArray, queued_s: Any = None) -> State:
        """If the arrivals of the last `queued_s` wait; by default, all that the criterion allows.

        The work has a column for each step time tried, and settles at the first that keeps up.
        """
        case, request, engine = self.case, self.case.request, self.case.profile.engine
        queued_s = self._forgiven_s if queued_s is None else queued_s
        stay_s, kinds, kv_tokens = self._stay_s, len(self._rates), self.kv_tokens[:, None]
        slots = np.minimum(self.slots, adapters)[:, None]
        counts = (adapters[:, None] + np.arange(kinds)[::-1]) // kinds  # of adapters, by rate
        offered_per_s = (counts @ self._rates)[:, None]
        request_shares = counts * self._rates / offered_per_s
        open_s = np.maximum(case.duration_s - stay_s, 1e-3 * case.duration_s)
        rate_per_s = offered_per_s * np.maximum(1 - queued_s / open_s, 1e-9)
        running, busy = rate_per_s * stay_s, counts @ self._is_busy
        dispersion = request_shares @ self._dispersion
        is_new = request_shares @ (1 - self._finds_busy)
        turn_s = 2 * np.maximum(queued_s, 0)  # between an adapter's turns at a slot

        block = engine.block_tokens
        prefix = engine.prefix_caching * (case.scenario.shared_prefix_tokens // block * block)
        shared = case.profile.held_tokens(prefix) - case.profile.held_tokens(0)
        held = running * (request.held_tokens - shared) + np.minimum(busy, slots) * shared
        cached = np.zeros_like(held)
        if prefix:
            # A freed prefix lasts until newer tokens have filled the rest of the cache.
            written_per_s = rate_per_s * (request.tokens - prefix / 2)
            kept_s = stay_s + np.maximum(kv_tokens - held, 0) / written_per_s
            kept_s += turn_s * np.maximum(1 - slots / busy, 0)  # a backlog is served in one turn
            hits = _chance_of_gap_within(kept_s[..., None] * self._rates, case.gap_cv)
            cached = prefix * np.einsum("...str,sr->...st", hits, request_shares)

        # A request meets the mean batch, and also itself and the rest of its burst.
        batch = running + dispersion * (self.slo is not None)
        in_batch, starting = np.minimum(busy + is_new, slots), rate_per_s * self._step_s
        decode_s, prefill_s = request.step_s(slots, case.rank, batch, in_batch, starting, cached)
        idle = np.maximum(adapters[:, None] - busy, 1e-9)
        is_loaded = is_new * (1 - np.clip((slots - busy) / idle, 0, 1))
        loading_s = starting * is_loaded * case.profile.load.from_cpu_ms(case.rank) / 1e3
        keeps_up = (decode_s + prefill_s + loading_s <= self._step_s) & (queued_s >= 0)

        if self.slo:
            patience = self._patience_s / stay_s
            most_running = running + _spare(running * dispersion, patience / dispersion)
            busy_variance = counts @ (self._is_busy * (1 - self._is_busy))
            wanted_slots = busy + 1 + _spare(busy_variance, patience)
        else:
            # A burst asks for one turn, so count the Poisson rate that is busy as often.
            turns_per_s = -np.log(np.maximum(1 - self._is_busy, 1e-15)) / stay_s
            holding = _holding_share(turns_per_s, stay_s, turn_s)
            most_running, wanted_slots = running, counts @ holding
            if not self._all_wait:  # fewer wait, so those that do wait longer
                turn_s = turn_s / np.maximum(1 - request_shares @ holding, _LEAST_WAITING_SHARE)
                holding = _holding_share(turns_per_s, stay_s, turn_s[..., None, :])
                wanted_slots = (counts[..., None] * holding).sum(axis=-2)
        step_tokens = running * case.profile.checked_tokens
        step_tokens = step_tokens + starting * (request.prompt_tokens - cached)
        has_room = (
            (held * most_running / running <= kv_tokens)
            & (most_running <= engine.max_sequences)
            & (rate_per_s * self._intake_s <= 1)
            & (step_tokens <= engine.max_batched_tokens)
        )
        tried = State(
            step_s=self._step_s,
            prefill_s=prefill_s,
            loading_s=loading_s,
            served_per_s=rate_per_s,
            running=running,
            batch_swing=np.sqrt(dispersion / running),
            busy_adapters=busy,
            kv_share=held / kv_tokens,
            cached_tokens=cached,
            has_capacity=keeps_up & has_room,
            has_slots=np.minimum(wanted_slots, adapters[:, None]) <= slots,
        )
        first = *np.indices(keeps_up.shape[:-1], sparse=True), keeps_up.argmax(axis=-1)
        return State(*(each[first] for each in np.broadcast_arrays(*tried)))


def _holding_share(rate_per_s: Any, stay_s: Any, wait_s: Any) -> Any:
    """The share of the time that an adapter holds a slot, if it waits `wait_s` for each turn.

    Slots are a polling system: a turn lasts until the backlog and later arrivals are done.
    """
    overlap = np.clip(rate_per_s * stay_s, 1e-9, 50)
    visit_s = stay_s * (np.log1p(rate_per_s * wait_s) + np.expm1(overlap) / overlap)
    return visit_s / (visit_s + wait_s + 1 / np.maximum(rate_per_s, 1e-12))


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
