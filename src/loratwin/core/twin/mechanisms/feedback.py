"""Skip-join multi-level feedback, with preemption by recompute (after FastServe)."""

import math

from pydantic import Field

from loratwin.core.compiled import inlined
from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.twin import kv_cache, waiting_queue
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.mechanisms.pool import blocks_to_pin
from loratwin.core.twin.state import BASE, NONE, Replica
from loratwin.core.workload import Traffic

LOWEST_LEVEL = 12


class Feedback(Mechanism):
    """Requests sink a level each time their service doubles, from `quantum_s` on.

    The first waiting request takes a slot, a sequence or blocks from those of lower levels. Service
    is priced as if the request ran alone, so it does not depend on the load.
    """

    name = "feedback"
    decides = "the order of admission"
    quantum_s: float = Field(default=2.0, gt=0)

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        if replica.limits["groups"]:
            raise InputError(
                "The mechanism feedback cannot preempt in a model with windows or recurrent state, "
                "nor with speculation. Leave it out."
            )
        replica.options["quantum_s"] = self.quantum_s
        replica.options["reorders"] = True


@inlined
def level_of(replica: Replica, index: int, generated: int) -> int:
    """Each level's quantum is twice the last. A long prompt skips those it would use up."""
    costs = replica.costs
    prefill_s = replica.requests[index].prompt_tokens * costs.prefill_token_s
    quanta = (prefill_s + (generated + 1) * costs.fixed_s) / replica.options.quantum_s
    return 0 if quanta <= 1 else min(LOWEST_LEVEL, math.ceil(math.log2(quanta)))


@inlined
def victim(replica: Replica) -> int:
    """The next running request that must make way for the first waiting one, or NONE."""
    scheduler = replica.scheduler
    with_slot = waiting_queue.first_of(replica, waiting_queue.HAS_SLOT)
    without = waiting_queue.first_of(replica, waiting_queue.NEEDS_SLOT)
    first = waiting_queue.earlier(replica, with_slot, without)
    request = replica.requests[first]
    level = level_of(replica, first, request.generated)
    if first != with_slot and scheduler.active_adapters == replica.limits.slots:
        return _newest_running_of(replica, _cheapest_lower_adapter(replica, level))
    blocks = kv_cache.blocks_for(replica, request.prompt_tokens + request.generated)
    has_blocks = blocks + blocks_to_pin(replica, first) <= replica.kv_cache.free_blocks
    if has_blocks and scheduler.running < replica.limits.sequences:
        return NONE
    return _lowest_running(replica, level)


@inlined
def _running_level(replica: Replica, index: int) -> int:
    """A request that prefills, or whose last step is in flight, is left alone."""
    request = replica.requests[index]
    if index == replica.scheduler.prefilling or request.last_step < replica.step.number:
        return -1
    generated = request.output_tokens - (request.last_step - replica.step.number + 1)
    return level_of(replica, index, generated)


@inlined
def _lowest_running(replica: Replica, above_level: int) -> int:
    lowest, lowest_level, index = NONE, above_level, replica.scheduler.newest_running
    while index != NONE:
        level = _running_level(replica, index)
        if level > lowest_level:
            lowest, lowest_level = index, level
        index = replica.requests[index].older
    return lowest


@inlined
def _cheapest_lower_adapter(replica: Replica, level: int) -> int:
    """Of the adapters whose running requests are all of lower levels, the one with the fewest."""
    step_number, index = replica.step.number, replica.scheduler.newest_running
    while index != NONE:
        if _running_level(replica, index) <= level:
            replica.adapter_options[replica.requests[index].adapter].spared_at_step = step_number
        index = replica.requests[index].older
    cheapest, fewest, index = BASE, 2**31, replica.scheduler.newest_running
    while index != NONE:
        number = replica.requests[index].adapter
        adapter = replica.adapters[number]
        is_spared = replica.adapter_options[number].spared_at_step == step_number
        if number != BASE and not is_spared and adapter.running < fewest:
            cheapest, fewest = number, adapter.running
        index = replica.requests[index].older
    return cheapest


@inlined
def _newest_running_of(replica: Replica, adapter: int) -> int:
    index = NONE if adapter == BASE else replica.scheduler.newest_running
    while index != NONE and replica.requests[index].adapter != adapter:
        index = replica.requests[index].older
    return index
