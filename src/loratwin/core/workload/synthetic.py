"""Traffic drawn at random from each adapter's rate."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from loratwin.core.errors import InputError, require_between, require_whole
from loratwin.core.workload.draws import alias_table, draw_requests
from loratwin.core.workload.lengths import Lengths
from loratwin.core.workload.prefixes import NO_STRANDS, ONE_STRAND, with_system_prompts
from loratwin.core.workload.replay import Replay
from loratwin.core.workload.requests import (
    BASE_MODEL,
    BATCH_REQUESTS,
    MAX_DURATION_S,
    MAX_REQUESTS,
    MAX_TOKENS,
    Requests,
    checked_ranks,
    empty_requests,
    numbers_between,
)

MAX_RATE_PER_S = 100_000
MAX_SEED = 2**63 - 1
_seed_sequence = lru_cache(16)(np.random.SeedSequence)  # all the runs of a sweep share a seed


class Workload:
    """Adapters, each with a rate and a rank, that receive requests for `duration_s`.

    `gap_cv` is the coefficient of variation of the gaps between one adapter's requests:
    1 is Poisson, and more is bursty (gamma gaps). The first `shared_prefix_tokens` of each prompt
    are its adapter's system prompt.
    """

    concurrency = tokens_per_step = priorities = None

    def __init__(
        self,
        rates_per_s: ArrayLike,
        ranks: ArrayLike,
        lengths: Lengths,
        duration_s: float = 3600.0,
        seed: int = 0,
        gap_cv: float = 1.0,
        base_rate_per_s: float = 0.0,
        shared_prefix_tokens: int = 0,
    ) -> None:
        self.rates_per_s = numbers_between("rates", rates_per_s, 0, MAX_RATE_PER_S)
        self.ranks = checked_ranks(ranks)
        if len(self.ranks) != len(self.rates_per_s):
            raise InputError("Give one rate and one rank for each adapter.")
        require_between("duration", duration_s, 1e-3, MAX_DURATION_S)
        require_whole("seed", seed, 0, MAX_SEED)
        require_between("gap_cv", gap_cv, 0.1, 10)
        require_between("base_rate_per_s", base_rate_per_s, 0, MAX_RATE_PER_S)
        require_whole("shared_prefix_tokens", shared_prefix_tokens, 0, MAX_TOKENS)
        self.shared_prefix_tokens = shared_prefix_tokens
        self.strands = ONE_STRAND if shared_prefix_tokens else NO_STRANDS
        self.lengths, self.duration_s, self.seed, self.gap_cv = lengths, duration_s, seed, gap_cv
        self._stream_rates_per_s = np.concatenate(([base_rate_per_s], self.rates_per_s))
        self.total_rate_per_s = float(self._stream_rates_per_s.sum())
        self.expected_requests = int(self.total_rate_per_s * duration_s)
        if self.expected_requests > MAX_REQUESTS:
            raise InputError(
                f"This run has about {self.expected_requests:,} requests, over the limit of "
                f"{MAX_REQUESTS:,}. Lower the rates, the adapters or the duration."
            )
        self.generated_share = lengths.generated_share
        self.longest_request_tokens = lengths.longest_request_tokens
        self.longest_output_tokens = lengths.longest_output_tokens

    def batches(self) -> Iterator[Requests]:
        batches = self._poisson_batches() if self.gap_cv == 1 else self._bursty_requests().batches()
        if not self.shared_prefix_tokens:
            return batches
        return (with_system_prompts(batch, self.shared_prefix_tokens) for batch in batches)

    def longest_request_tokens_by_adapter(self) -> NDArray:
        """The base model's first."""
        return self.longest_request_tokens * (self._stream_rates_per_s > 0)

    def to_replay(self, to_the_end: bool = False) -> Replay:
        """The same requests as an explicit list; with `to_the_end`, run until all are done."""
        columns = map(np.concatenate, zip(empty_requests(0), *self.batches(), strict=True))
        requests = with_system_prompts(Requests(*columns), self.shared_prefix_tokens)
        return Replay.of(requests, self.ranks, None if to_the_end else self.duration_s)

    def _poisson_batches(self) -> Iterator[Requests]:
        """Independent Poisson streams add up to one, whose requests pick their adapter at random.

        As in vLLM's benchmark, the stream is conditioned on its expected count, and lengths are
        drawn without replacement. So a run offers the load asked for, whatever its seed.
        """
        generator = np.random.Generator(np.random.SFC64(_seed_sequence(self.seed)))
        count = int(self.total_rate_per_s * self.duration_s + generator.random())
        if count == 0:
            return
        key = np.uint64(generator.bit_generator.random_raw())
        table = alias_table(self._stream_rates_per_s / self.total_rate_per_s)
        deck, now_s = self.lengths.pairs.copy(), 0.0
        for drawn in range(0, count, BATCH_REQUESTS):
            batch = empty_requests(min(BATCH_REQUESTS, count - drawn))
            gaps = generator.standard_exponential(out=batch.arrival_s)
            later_gaps = generator.gamma(count - drawn - len(gaps) + 1)
            gap_s = (self.duration_s - now_s) / (gaps.sum() + later_gaps)
            draw_requests(*batch, key, drawn, now_s, gap_s, *table, deck)
            now_s = batch.arrival_s[-1]
            yield batch

    def _bursty_requests(self) -> Requests:
        generator = np.random.Generator(np.random.SFC64(_seed_sequence(self.seed)))
        streams = [self._gamma_arrivals_s(rate, generator) for rate in self._stream_rates_per_s]
        adapters = np.arange(BASE_MODEL, len(self.ranks), dtype=np.int32)
        arrival_s = np.concatenate(streams)
        order = np.argsort(arrival_s, kind="stable")
        pairs = generator.integers(len(self.lengths.prompt_tokens), size=len(order))
        return Requests(
            arrival_s[order],
            np.repeat(adapters, [len(stream) for stream in streams])[order],
            self.lengths.prompt_tokens[pairs],
            self.lengths.output_tokens[pairs],
        )

    def _gamma_arrivals_s(self, rate_per_s: float, generator: np.random.Generator) -> NDArray:
        if rate_per_s == 0:
            return np.empty(0)
        shape, scale_s = self.gap_cv**-2, self.gap_cv**2 / rate_per_s
        # Start inside a length-biased gap, or every adapter would burst at time zero.
        arrival_s = generator.random(1) * generator.gamma(shape + 1, scale_s)
        while arrival_s[-1] < self.duration_s:
            count = int((self.duration_s - arrival_s[-1]) * rate_per_s) + 32
            later_s = arrival_s[-1] + generator.gamma(shape, scale_s, count).cumsum()
            arrival_s = np.concatenate((arrival_s, later_s))
        return arrival_s[arrival_s < self.duration_s]
