"""Skip-join multi-level feedback, with preemption by recompute (after FastServe)."""

from pydantic import Field

from loratwin.compiled import inlined
from loratwin.profile import Profile
from loratwin.twin import batch, queue
from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.mechanisms.levels import level_of
from loratwin.twin.mechanisms.pool import blocks_to_pin
from loratwin.twin.state import BASE, NONE, Engine
from loratwin.workload import Traffic


class Feedback(Mechanism):
    """Requests sink a level each time their service doubles, from `quantum_s` on.

    The first waiting request takes a slot, a sequence or blocks from those of lower levels. Service
    is priced as if the request ran alone, so it does not depend on the load.
    """

    name = "feedback"
    decides = "the order of admission"
    quantum_s: float = Field(default=2.0, gt=0)

    def configure(self, engine: Engine, profile: Profile, traffic: Traffic) -> Engine:
        engine.options["quantum_s"] = self.quantum_s
        engine.options["reorders"] = True
        return engine


@inlined
def make_room(engine: Engine) -> None:
    scheduler = engine.scheduler
    with_slot = queue.first_of(engine, queue.HAS_SLOT)
    first = queue.earlier(engine, with_slot, queue.first_of(engine, queue.NEEDS_SLOT))
    request = engine.requests[first]
    level = level_of(engine, first, request.generated)
    if first != with_slot and scheduler.active_adapters == engine.limits.slots:
        adapter = _cheapest_lower_adapter(engine, level)
        if adapter == BASE:
            return
        _displace(engine, adapter)
    tokens = batch.tokens_to_prefill(engine, first)
    while (
        scheduler.running == engine.limits.sequences
        or batch.blocks_for(engine, tokens) + blocks_to_pin(engine, request.adapter)
        > scheduler.free_blocks
    ):
        lowest = _lowest_running(engine, level)
        if lowest == NONE:
            return
        _preempt(engine, lowest)


@inlined
def _running_level(engine: Engine, index: int) -> int:
    """A request that prefills, or whose last step is in flight, is left alone."""
    request = engine.requests[index]
    if index == engine.scheduler.prefilling or request.last_step < engine.step.number:
        return -1
    generated = request.output_tokens - (request.last_step - engine.step.number + 1)
    return level_of(engine, index, generated)


@inlined
def _lowest_running(engine: Engine, above_level: int) -> int:
    lowest, lowest_level, index = NONE, above_level, engine.scheduler.newest_running
    while index != NONE:
        level = _running_level(engine, index)
        if level > lowest_level:
            lowest, lowest_level = index, level
        index = engine.requests[index].older
    return lowest


@inlined
def _cheapest_lower_adapter(engine: Engine, level: int) -> int:
    """Of the adapters whose running requests are all of lower levels, the one with the fewest."""
    step_number, index = engine.step.number, engine.scheduler.newest_running
    while index != NONE:
        if _running_level(engine, index) <= level:
            engine.adapters[engine.requests[index].adapter].spared_at_step = step_number
        index = engine.requests[index].older
    cheapest, fewest, index = BASE, 2**31, engine.scheduler.newest_running
    while index != NONE:
        number = engine.requests[index].adapter
        adapter = engine.adapters[number]
        if number != BASE and adapter.spared_at_step != step_number and adapter.running < fewest:
            cheapest, fewest = number, adapter.running
        index = engine.requests[index].older
    return cheapest


@inlined
def _displace(engine: Engine, adapter: int) -> None:
    index = engine.scheduler.newest_running
    while index != NONE:
        older = engine.requests[index].older
        if engine.requests[index].adapter == adapter:
            _preempt(engine, index)
        index = older


@inlined
def _preempt(engine: Engine, index: int) -> None:
    # Unlike a preemption for lack of blocks, this one does not hold up admission.
    engine.totals.preemptions += 1
    batch.preempt(engine, index)
