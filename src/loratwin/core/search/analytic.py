"""A model with no simulation: throughput is the offered load or the capacity, whichever is less.

Slots are a polling system. An adapter waits a time C for one, and then holds it until its backlog
and its later arrivals are done. C is the wait at which the adapters want just the slots there are.
"""

from typing import Any, NamedTuple

import numpy as np

from loratwin.core.profile import Profile, StepShape, slot_rank
from loratwin.core.search.grid import Grid
from loratwin.core.twin import SERVED_SHARE
from loratwin.core.workload import Lengths, Scenario

_WAITS_S = np.append(0, np.geomspace(0.01, 1e5, 160))[:, None]
_ROUNDS = 14


class Estimate(NamedTuple):
    offered_tok_s: float
    total_tok_s: float
    mean_wait_s: float


def held_tokens(lengths: Lengths) -> float:
    """The mean context of a running request. Long answers count more, since they run longer."""
    context_tokens = lengths.prompt_tokens + lengths.output_tokens / 2
    return float(np.average(context_tokens, weights=lengths.output_tokens))


def holding_share(rate_per_s: Any, stay_s: Any, wait_s: Any) -> Any:
    """The share of the time that an adapter holds a slot, if it waits `wait_s` for each turn."""
    overlap = np.clip(rate_per_s * stay_s, 1e-9, 50)
    visit_s = stay_s * (np.log1p(rate_per_s * wait_s) + np.expm1(overlap) / overlap)
    return visit_s / (visit_s + wait_s + 1 / np.maximum(rate_per_s, 1e-12))


def estimate(
    profile: Profile, scenario: Scenario, adapters: int, slots: int, duration_s: float
) -> Estimate:
    lengths, engine, rank = profile.lengths, profile.engine, slot_rank(max(scenario.ranks))
    prompt, output = lengths.prompt_tokens.mean(), lengths.output_tokens.mean()
    held = held_tokens(lengths)
    pairs = profile.prompt_pairs(lengths.prompt_tokens).mean()
    rates = np.array(scenario.rates_per_s)
    counts = np.bincount(np.arange(adapters) % len(rates), minlength=len(rates))
    rate_per_s = counts @ rates

    def step_s(batch: float, in_batch: float) -> float:
        shape = StepShape(slots, rank, batch, batch * prompt / output, batch * held, in_batch)
        return profile.step_ms(shape._replace(prefill_pairs=batch * pairs / output)) / 1e3

    most_running = min(
        profile.kv_tokens(slots, rank) / held,
        engine.max_sequences,
        engine.max_batched_tokens * output / (prompt + output),
    )
    capacity_per_s = most_running / output / step_s(most_running, slots)

    stay_s, wait_s = output * step_s(1, 1), 0.0
    for _ in range(_ROUNDS):
        holding = holding_share(rates, stay_s, _WAITS_S)
        row = min(int((holding @ counts > slots).sum()), len(_WAITS_S) - 1)
        wait_s = float(counts * rates @ (1 - holding[row]) * _WAITS_S[row, 0] / 2 / rate_per_s)
        batch = min(rate_per_s * stay_s, most_running)
        stay_s = output * step_s(batch, min(slots, holding[row] @ counts))

    # What is still waiting or running at the end does not count.
    served_per_s = min(rate_per_s * max(0, 1 - (wait_s + stay_s) / duration_s), capacity_per_s)
    wait_s += max(0, 1 - capacity_per_s / rate_per_s) * duration_s / 2
    offered_tok_s = rate_per_s * (prompt + output / lengths.generated_share)
    return Estimate(offered_tok_s, served_per_s * (prompt + output), wait_s)


def estimated_best_cell(
    profile: Profile, scenario: Scenario, grid: Grid, duration_s: float
) -> tuple[int, int] | None:
    """The most adapters that do not starve, with the slots that serve the most."""
    startable = [slots for slots in grid.slots if profile.starts(slots, max(scenario.ranks))]
    for adapters in reversed(grid.adapters):
        row = {
            slots: estimate(profile, scenario, adapters, slots, duration_s)
            for slots in startable
            if slots <= adapters
        }
        slots = max(row, key=lambda count: row[count].total_tok_s, default=0)
        if slots and row[slots].total_tok_s >= SERVED_SHARE * row[slots].offered_tok_s:
            return adapters, slots
    return None
