"""An operator's traffic, as read from a log or drawn from a table of rates."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.units import DAY_S
from loratwin.core.workload import Replay, Requests
from loratwin.core.workload.prefixes import as_conversations, with_system_prompts

CACHED_TOKENS_READINGS = ("system-prompt", "conversations")


class MeasuredLatencies(NamedTuple):
    """Of each request, in order, and NaN where the log does not say."""

    ttft_ms: NDArray[np.float64]
    tpot_ms: NDArray[np.float64]

    def take(self, rows: slice | NDArray) -> "MeasuredLatencies":
        return MeasuredLatencies(self.ttft_ms[rows], self.tpot_ms[rows])


@dataclass(frozen=True, eq=False)
class TrafficLog:
    """`requests.adapter` indexes `names` and `ranks`, or is -1. The first arrival is at 0 s."""

    requests: Requests
    names: tuple[str, ...]
    ranks: NDArray[np.int32]
    span_s: float
    unranked: int = 0  # how many adapters' ranks are only `--rank`'s, or assumed
    # Where each adapter's weights are, for those whose place is known.
    paths: dict[str, Path] = field(default_factory=dict)
    # The models that the adapters' own configs say they were trained on.
    base_models: frozenset[str] = frozenset()
    # The clock time of the first request, in UTC, if the log has one.
    started_at: datetime | None = None
    # The arrivals were drawn from rates, so other draws are as good.
    is_drawn: bool = False
    source: str = ""
    # How many rows were left out, by reason.
    left_out: dict[str, int] = field(default_factory=dict)
    # What the reader assumed, in whole sentences.
    notes: tuple[str, ...] = ()
    # The columns that were read for each role, and those that were not read.
    columns: dict[str, str] = field(default_factory=dict)
    ignored_columns: tuple[str, ...] = ()
    measured: MeasuredLatencies | None = None
    servers: NDArray | None = None  # a number for each request's, where that matters
    # If the log allows two readings, `requests` are conversations. In the other, these leading
    # tokens of each prompt are its adapter's system prompt.
    system_prompt_tokens: NDArray | None = None
    # The modules that the adapters' files have weights for, where those were read.
    modules: frozenset[str] = frozenset()
    # Of the adapters that have their own, for a server that speculates.
    tokens_per_step: dict[str, float] = field(default_factory=dict)
    # Those that each adapter was given. The base model's are under the empty name.
    tiers: dict[str, frozenset[str]] = field(default_factory=dict)

    @property
    def clock_s(self) -> float:
        """The time of day at which it starts, in UTC. Without dates, that is midnight."""
        return self.started_at.timestamp() % DAY_S if self.started_at else 0.0

    def take(self, rows: slice | NDArray) -> "TrafficLog":
        columns = {name: getattr(self, name) for name in ("servers", "system_prompt_tokens")}
        taken = {name: values[rows] for name, values in columns.items() if values is not None}
        measured = self.measured and self.measured.take(rows)
        return replace(self, requests=self.requests.take(rows), measured=measured, **taken)

    def replay(
        self, requests: Requests, adapters: NDArray, priorities: NDArray | None = None
    ) -> Replay:
        """Of requests whose `adapter` indexes these of the log's adapters."""
        own = self.tokens_per_step
        gains = [own.get(self.names[number], np.nan) for number in adapters] if own else None
        return Replay.of(
            requests, self.ranks[adapters], tokens_per_step=gains, priorities=priorities
        )

    def noting(self, note: str) -> "TrafficLog":
        return replace(self, notes=(*self.notes, note))

    def with_cached_tokens(self, cached: NDArray | None, reading: str | None) -> "TrafficLog":
        """Without a `reading`, it has both, unless they come to the same."""
        if cached is None or not cached.any():
            return self
        cached = np.minimum(cached, self.requests.prompt_tokens)
        chats = None if reading == "system-prompt" else as_conversations(self.requests, cached)
        if chats is None:
            log = replace(self, requests=with_system_prompts(self.requests, cached))
            return log.noting("The cached tokens are each adapter's system prompt.")
        log = replace(self, requests=self.requests.with_prefixes(chats))
        if reading:
            return log.noting("The cached tokens are earlier turns of conversations.")
        return replace(log, system_prompt_tokens=cached).noting(
            "The cached tokens may be system prompts or earlier turns of conversations, so both "
            "must meet the target; see --cached-tokens."
        )

    @cached_property
    def longest_tokens(self) -> int:
        return int((self.requests.prompt_tokens + self.requests.output_tokens).max())

    def numbered_by_traffic(self) -> "TrafficLog":
        """The quietest adapter first. Ties go by rank and then by who came first, never by name."""
        adapter, count = self.requests.adapter, len(self.names)
        first_row = np.full(count + 1, len(adapter))
        np.minimum.at(first_row, adapter, np.arange(len(adapter)))
        order = np.lexsort((first_row[:-1], self.ranks, np.array(self.request_counts()[1:])))
        numbers = np.append(order.argsort(), -1).astype(np.int32)
        requests = self.requests._replace(adapter=numbers[adapter])
        names = tuple(self.names[number] for number in order)
        return replace(self, requests=requests, names=names, ranks=self.ranks[order])

    def request_counts(self) -> list[int]:
        """The base model's, and then each adapter's."""
        return np.bincount(self.requests.adapter + 1, minlength=len(self.names) + 1).tolist()
