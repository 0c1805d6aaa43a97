"""Traffic given request by request."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from loratwin.errors import InputError, require_between
from loratwin.workload.requests import (
    BASE_MODEL,
    MAX_DURATION_S,
    MAX_REQUESTS,
    MAX_TOKENS,
    Requests,
    checked_ranks,
    numbers_between,
    whole_numbers_between,
)


class Replay:
    """An explicit request list. `adapter` indexes `ranks`, and is -1 for the base model.

    The run ends at `duration_s`, and later arrivals are left out. Without it, the run ends when
    the last request has finished.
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
    ) -> None:
        self.ranks = checked_ranks(ranks)
        requests = Requests(
            numbers_between("arrival_s", arrival_s, 0, MAX_DURATION_S),
            whole_numbers_between("adapter", adapter, BASE_MODEL, len(self.ranks) - 1),
            whole_numbers_between("prompt_tokens", prompt_tokens, 1, MAX_TOKENS),
            whole_numbers_between("output_tokens", output_tokens, 1, MAX_TOKENS),
        )
        if len({len(column) for column in requests}) > 1:
            raise InputError("Give an arrival, an adapter and both lengths for every request.")
        if len(requests.arrival_s) > MAX_REQUESTS:
            raise InputError(f"The list is over the limit of {MAX_REQUESTS:,} requests. Cut it.")
        order = np.argsort(requests.arrival_s, kind="stable")
        if duration_s is not None:
            require_between("duration_s", duration_s, 1e-3, MAX_DURATION_S)
            order = order[requests.arrival_s[order] < duration_s]
        self.duration_s = duration_s
        self.requests = requests = requests.take(order)
        self.expected_requests = len(order)
        total_tokens = requests.prompt_tokens + requests.output_tokens
        self.longest_request_tokens = int(total_tokens.max(initial=0))
        self.longest_output_tokens = int(requests.output_tokens.max(initial=0))

    def batches(self) -> Iterator[Requests]:
        return self.requests.batches()
