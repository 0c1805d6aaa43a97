"""Made-up traffic."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.traces import TrafficLog
from loratwin.core.workload import Lengths, Workload
from loratwin.core.workload.prefixes import STRAND, with_system_prompts
from loratwin.core.workload.requests import Prefixes, Requests


class Mix(NamedTuple):
    adapters: int
    rate_per_s: float
    zipf: float = 0.0
    ranks: tuple[int, ...] = (16,)
    gap_cv: float = 1.0

    def workload(self, lengths: Lengths, duration_s: float, seed: int = 0) -> Workload:
        """Numbers and ranks are unrelated to popularity."""
        generator = np.random.default_rng(seed)
        weights = generator.permutation(np.arange(1, self.adapters + 1) ** -float(self.zipf))
        ranks = generator.permutation(np.resize(self.ranks, self.adapters))
        rates_per_s = self.rate_per_s * weights / weights.sum()
        return Workload(rates_per_s, ranks, lengths, duration_s, seed, self.gap_cv)

    def log(self, profile: Profile, duration_s: float, seed: int = 0) -> TrafficLog:
        return self.log_with(profile.lengths, duration_s, seed)

    def log_with(self, lengths: Lengths, duration_s: float, seed: int) -> TrafficLog:
        workload = self.workload(lengths, duration_s, seed)
        names = tuple(f"adapter-{number:04}" for number in range(self.adapters))
        return TrafficLog(workload.to_replay().requests, names, workload.ranks, duration_s)


def as_conversations(requests: Requests, system_tokens: int, turns: int) -> Requests:
    """Each `turns` requests of an adapter in a row become one conversation.

    Prompts begin with `system_tokens` that their adapter shares. A turn's prompt gains the
    questions and answers before it.
    """
    if turns == 1:
        return with_system_prompts(requests, system_tokens)
    said = pd.Series(requests.prompt_tokens - system_tokens + requests.output_tokens)
    # Adapters start at different turns, or every conversation would be young at first.
    place = said.groupby(requests.adapter).cumcount() + requests.adapter
    conversations = said.groupby([requests.adapter, place // turns])
    prompt_tokens = (requests.prompt_tokens + conversations.cumsum() - said).to_numpy(np.int32)
    # Strand 1 is the system prompt, which every conversation's strand continues.
    strands = np.zeros(2 + conversations.ngroups, STRAND)
    strands[2:] = 1, system_tokens
    prefixes = Prefixes((2 + conversations.ngroup()).to_numpy(np.int32), prompt_tokens, strands)
    return requests._replace(prompt_tokens=prompt_tokens).with_prefixes(prefixes)
