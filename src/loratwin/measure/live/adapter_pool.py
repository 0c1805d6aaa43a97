"""The adapters of one start. vLLM tells adapters apart by name, so a rank needs only one file."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from loratwin.measure.live.start_plan import Start


class Adapter(NamedTuple):
    name: str
    rank: int


class AdapterPool:
    def __init__(self, start: Start) -> None:
        copies = range(math.ceil(start.adapters / len(start.ranks)))
        self.resident = [_adapter(rank, copy) for copy in copies for rank in start.ranks]
        # One more than CPU memory holds, so that going round them in order always reads the disk.
        # It comes first, so that a whole round leaves exactly the resident ones in memory.
        spare = [Adapter("spare", start.ranks[0])] if self.resident else []
        self.registered = spare + self.resident

    def names_for(self, ranks: Iterable[int]) -> list[str]:
        """A different resident adapter for each entry of `ranks`."""
        used: Counter[int] = Counter()
        names = []
        for rank in ranks:
            names.append(_adapter(rank, used[rank]).name)
            used[rank] += 1
        return names


def _adapter(rank: int, copy: int) -> Adapter:
    return Adapter(f"rank{rank}-{copy}", rank)
