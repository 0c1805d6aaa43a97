"""The flags that an operator chooses for one vLLM server."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from loratwin.core.errors import InputError, require_whole
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.workload.requests import MAX_ADAPTERS, MAX_RANK

ALWAYS = (0.0, math.inf)


@dataclass(frozen=True)
class ServerConfig:
    slots: int  # --max-loras; 0 turns LoRA off
    cpu_slots: int | None = None  # --max-cpu-loras; by default, every adapter
    max_rank: int | None = None  # --max-lora-rank; by default, the smallest that fits
    max_model_len: int | None = None  # by default, the profile's
    cold_start: bool = True  # no adapter has been used yet, as in a benchmark
    mechanisms: Sequence[Mechanism] = ()  # what-if changes to vLLM
    prefix_caching: bool | None = None  # --enable-prefix-caching; by default, the profile's
    by_priority: bool = False  # --scheduling-policy priority
    serves_s: tuple[float, float] = ALWAYS  # when a router sends it requests; then it drains

    def __post_init__(self) -> None:
        require_whole("slots", self.slots, 0, MAX_ADAPTERS)
        if self.cpu_slots is not None:
            require_whole("cpu_slots", self.cpu_slots, self.slots, MAX_ADAPTERS)
        if self.max_rank is not None:
            require_whole("max_rank", self.max_rank, 1, MAX_RANK)
        if self.max_model_len is not None:
            require_whole("max_model_len", self.max_model_len, 2, 2**30)
        object.__setattr__(self, "mechanisms", tuple(self.mechanisms))
        decided = [mechanism.decides for mechanism in self.mechanisms]
        decided += ["the order of admission"] * self.by_priority
        if twice := [what for what in decided if decided.count(what) > 1]:
            raise InputError(f"Two mechanisms decide {twice[0]}. Leave one out.")
