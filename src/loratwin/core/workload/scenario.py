"""The paper's description of traffic: a few rates and ranks, shared out among N adapters."""

import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from loratwin.core.errors import InputError, require_whole
from loratwin.core.workload.lengths import Lengths
from loratwin.core.workload.requests import MAX_ADAPTERS, checked_ranks, numbers_between
from loratwin.core.workload.synthetic import MAX_RATE_PER_S, MAX_SEED, Workload


@dataclass(frozen=True)
class Scenario:
    """Rates and ranks, dealt round-robin to the adapters and paired at random.

    The order in which they are given does not matter: the highest rate is dealt first.
    """

    rates_per_s: tuple[float, ...]
    ranks: tuple[int, ...]
    shared_prefix_tokens: int = 0  # of each prompt, as its adapter's system prompt

    def __post_init__(self) -> None:
        rates = numbers_between("rates", self.rates_per_s, 0, MAX_RATE_PER_S)
        ranks = checked_ranks(self.ranks)
        if not (rates.any() and len(ranks)):
            raise InputError("Give at least one rate above 0, and one rank.")
        object.__setattr__(self, "rates_per_s", tuple(sorted(rates.tolist(), reverse=True)))
        object.__setattr__(self, "ranks", tuple(sorted(ranks.tolist())))

    @classmethod
    def parse(cls, rates: str, ranks: str, shared_prefix_tokens: int = 0) -> "Scenario":
        """From lists separated by commas or spaces."""
        return cls(_parse_list("rates", rates), _parse_list("ranks", ranks), shared_prefix_tokens)

    @property
    def rates_text(self) -> str:
        return " ".join(f"{rate:.10g}" for rate in self.rates_per_s)

    @property
    def ranks_text(self) -> str:
        return " ".join(map(str, self.ranks))

    def workload(
        self,
        adapters: int,
        lengths: Lengths,
        duration_s: float = 3600.0,
        seed: int = 0,
        gap_cv: float = 1.0,
    ) -> Workload:
        require_whole("adapters", adapters, 1, MAX_ADAPTERS)
        require_whole("seed", seed, 0, MAX_SEED)
        rate_turn, rank_turn = _turns(adapters, seed, len(self.rates_per_s), len(self.ranks))
        rates, ranks = np.array(self.rates_per_s)[rate_turn], np.array(self.ranks[::-1])[rank_turn]
        shared_tokens = self.shared_prefix_tokens
        return Workload(rates, ranks, lengths, duration_s, seed, gap_cv, 0, shared_tokens)


@lru_cache(64)
def _turns(adapters: int, seed: int, rates: int, ranks: int) -> tuple[NDArray, NDArray]:
    """Which rate and which rank each adapter gets. All the scenarios of a sweep share these."""
    shuffled = np.random.Generator(np.random.SFC64([seed, 1])).permutation(adapters)
    return np.arange(adapters) % rates, shuffled % ranks


def _parse_list(name: str, text: str) -> tuple:
    if re.search(r"\d,\d", text) and re.search(r"\d\s+\d", text):
        raise InputError(f"{name} is {text!r}: write decimals with a point, as in 0.4 0.05.")
    try:
        return tuple(float(word) for word in text.replace(",", " ").split())
    except ValueError:
        raise InputError(
            f"{name} is {text!r}: give numbers separated by commas or spaces."
        ) from None
