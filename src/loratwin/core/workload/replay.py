"""Traffic given request by request."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from loratwin.core.errors import InputError, require_between, require_whole
from loratwin.core.workload.prefixes import (
    MOONCAKE_HASH_TOKENS,
    NO_STRANDS,
    prefixes_from_chains,
    prefixes_from_ids,
)
from loratwin.core.workload.requests import (
    BASE_MODEL,
    MAX_DURATION_S,
    MAX_REQUESTS,
    MAX_TOKENS,
    Requests,
    by_adapter,
    checked_ranks,
    numbers_between,
    whole_numbers_between,
)


class Replay:
    """An explicit request list. `adapter` indexes `ranks`, and is -1 for the base model.

    The run ends at `duration_s`, and later arrivals are left out. Without it, the run ends when
    the last request has finished.

    Requests with one `prefix_id` share their leading `prefix_tokens`. Or each has a list of
    `block_hashes`, one for every `hash_tokens` of its prompt, and two share as far as those agree.

    With `concurrency`, a request is sent at its time or when fewer than that many are open,
    whichever is later, and its latency counts from then.

    On a server that speculates, `tokens_per_step` gives each adapter's own. NaN is the profile's.
    If it schedules `by_priority`, the lowest of `priorities` goes first. The base model has 0.
    """

    generated_share = 1.0

    def __init__(
        self,
        arrival_s: ArrayLike,
        adapter: ArrayLike,
        prompt_tokens: ArrayLike,
        output_tokens: ArrayLike,
        ranks: ArrayLike,
        duration_s: float | None = None,
        *,
        prefix_id: ArrayLike | None = None,
        prefix_tokens: ArrayLike | None = None,
        block_hashes: Sequence[Sequence] | None = None,
        hash_tokens: int = MOONCAKE_HASH_TOKENS,
        concurrency: int | None = None,
        tokens_per_step: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> None:
        self._keep_adapters(ranks, tokens_per_step, priorities)
        requests = _checked(arrival_s, adapter, prompt_tokens, output_tokens, len(self.ranks))
        count = len(requests.arrival_s)
        if (prefix_id is None) != (prefix_tokens is None):
            raise InputError("Give prefix_id and prefix_tokens together.")
        if prefix_id is not None and block_hashes is not None:
            raise InputError("Give either prefix_id or block_hashes, not both.")
        if prefix_id is not None and prefix_tokens is not None:
            requests = requests.with_prefixes(prefixes_from_ids(prefix_id, prefix_tokens, count))
        elif block_hashes is not None:
            requests = requests.with_prefixes(
                prefixes_from_chains(block_hashes, hash_tokens, count)
            )
        self._keep(requests, duration_s, concurrency)

    @classmethod
    def of(
        cls,
        requests: Requests,
        ranks: ArrayLike,
        duration_s: float | None = None,
        concurrency: int | None = None,
        tokens_per_step: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> "Replay":
        """From whole `Requests`, such as a log's, with their prefixes."""
        replay = cls.__new__(cls)
        replay._keep_adapters(ranks, tokens_per_step, priorities)
        checked = _checked(*requests, len(replay.ranks)).with_prefixes(requests.prefixes)
        replay._keep(checked, duration_s, concurrency)
        return replay

    def batches(self) -> Iterator[Requests]:
        return self.requests.batches()

    def longest_request_tokens_by_adapter(self) -> NDArray[np.int32]:
        """The base model's first."""
        longest, requests = np.zeros(len(self.ranks) + 1, np.int32), self.requests
        tokens = requests.prompt_tokens + requests.output_tokens
        np.maximum.at(longest, requests.adapter - BASE_MODEL, tokens)
        return longest

    def _keep_adapters(
        self, ranks: ArrayLike, tokens_per_step: ArrayLike | None, priorities: ArrayLike | None
    ) -> None:
        self.ranks = checked_ranks(ranks)
        self.tokens_per_step = by_adapter("tokens_per_step", tokens_per_step, len(self.ranks))
        self.priorities = by_adapter("priorities", priorities, len(self.ranks))
        if self.priorities is not None:  # the twin sorts them as 32-bit floats
            whole_numbers_between("priorities", self.priorities, -(2**24), 2**24)

    def _keep(self, requests: Requests, duration_s: float | None, concurrency: int | None) -> None:
        if concurrency is not None:
            require_whole("concurrency", concurrency, 1, MAX_REQUESTS)
        if (requests.arrival_s[1:] < requests.arrival_s[:-1]).any():
            requests = requests.take(np.argsort(requests.arrival_s, kind="stable"))
        if duration_s is not None:
            require_between("duration_s", duration_s, 1e-3, MAX_DURATION_S)
            requests = requests.take(slice(requests.arrival_s.searchsorted(duration_s)))
        self.requests, self.duration_s, self.concurrency = requests, duration_s, concurrency
        self.strands = NO_STRANDS if requests.prefixes is None else requests.prefixes.strands
        self.expected_requests = len(requests.arrival_s)
        total_tokens = requests.prompt_tokens + requests.output_tokens
        self.longest_request_tokens = int(total_tokens.max(initial=0))
        self.longest_output_tokens = int(requests.output_tokens.max(initial=0))


def _checked(
    arrival_s: ArrayLike,
    adapter: ArrayLike,
    prompt_tokens: ArrayLike,
    output_tokens: ArrayLike,
    adapters: int,
) -> Requests:
    requests = Requests(
        numbers_between("arrival_s", arrival_s, 0, MAX_DURATION_S),
        whole_numbers_between("adapter", adapter, BASE_MODEL, adapters - 1),
        whole_numbers_between("prompt_tokens", prompt_tokens, 1, MAX_TOKENS),
        whole_numbers_between("output_tokens", output_tokens, 1, MAX_TOKENS),
    )
    if len({len(column) for column in requests}) > 1:
        raise InputError("Give an arrival, an adapter and both lengths for every request.")
    if len(requests.arrival_s) > MAX_REQUESTS:
        raise InputError(f"The list is over the limit of {MAX_REQUESTS:,} requests. Cut it.")
    return requests
