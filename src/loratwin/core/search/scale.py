"""How a testbed's capacity compares with that of the paper's H100s."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from loratwin.core.profile import Profile, StepShape
from loratwin.core.profile.memory import SLOT_RANKS

# Between the figures of the paper's two testbeds, for which its grid was chosen.
_H100_SLOTS, _H100_REQ_S = 640, 24.0
# Past this, a sweep takes too long and a run has too many requests.
_MAX_FACTOR = 4.0
# The paper's grid starts at 16 and ends at 384, which this turns into 1 and 6.
_MIN_COUNT_FACTOR = 1 / 64
# Larger batches add little throughput, and real traffic seldom fills them.
_BUSY_BATCH = 256


@dataclass(frozen=True)
class Scale:
    """What turns values chosen for the paper's H100s into values for another testbed."""

    count_factor: float = 1.0  # for adapters and slots
    rate_factor: float = 1.0  # for the rate of one adapter

    def count(self, count: int) -> int:
        return max(1, round(count * self.count_factor))

    def counts(self, counts: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(set(map(self.count, counts))))

    def rates_per_s(self, rates_per_s: Iterable[float]) -> tuple[float, ...]:
        return tuple(rate * self.rate_factor for rate in rates_per_s)


def scale_for(profile: Profile) -> Scale:
    """Counts follow the useful slots, and rates then load the server as they load an H100."""
    count_factor = max(_snapped(useful_slots(profile) / _H100_SLOTS), _MIN_COUNT_FACTOR)
    return Scale(count_factor, _snapped(busy_req_s(profile) / _H100_REQ_S) / count_factor)


def useful_slots(profile: Profile) -> float:
    """No more than fit in memory at the lowest rank, or than requests that can run at once."""
    memory = profile.memory
    slot_tokens = memory.slot_tokens(SLOT_RANKS[0])
    spare_tokens = memory.kv_tokens_without_slots - profile.tokens_to_start()
    fitting = spare_tokens / slot_tokens if slot_tokens else math.inf
    return max(1.0, min(fitting, _largest_batch(profile)))


def busy_req_s(profile: Profile) -> float:
    """Roughly the requests that a busy server finishes in a second, from the cost of one step."""
    lengths, batch = profile.request_lengths, min(_largest_batch(profile), _BUSY_BATCH)
    finishing = batch / lengths.mean_output_tokens
    slots = max(1.0, min(useful_slots(profile), batch) / 8)
    prefill_tokens = finishing * lengths.mean_prompt_tokens
    context_tokens = batch * _held_tokens(profile)
    shape = StepShape(slots, SLOT_RANKS[0], batch, prefill_tokens, context_tokens, slots)
    pairs = finishing * profile.prompt_pairs(profile.lengths.prompt_tokens).mean()
    return 1000 * finishing / float(profile.step_ms(shape._replace(prefill_pairs=pairs)))


def _held_tokens(profile: Profile) -> float:
    lengths = profile.request_lengths
    return lengths.mean_prompt_tokens + lengths.mean_output_tokens / 2


def _largest_batch(profile: Profile) -> float:
    fitting = profile.memory.kv_tokens_without_slots / _held_tokens(profile)
    return max(1.0, min(fitting, profile.engine.max_sequences))


def _snapped(ratio: float) -> float:
    """A power of two, and 1 within a factor of two, so that calibrating again keeps the grid."""
    return 1.0 if 0.5 < ratio < 2 else min(2.0 ** round(math.log2(ratio)), _MAX_FACTOR)
