"""A limit on how long busy adapters may overtake a request that waits for a slot."""

from pydantic import Field

from loratwin.compiled import inlined
from loratwin.profile import Profile
from loratwin.twin import queue
from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.state import NONE, Engine
from loratwin.workload import Traffic


class Ageing(Mechanism):
    """After `max_wait_s`, nothing later is admitted, so it gets the next slot to drain."""

    name = "ageing"
    decides = "the order of admission"
    max_wait_s: float = Field(default=2.0, ge=0)

    def configure(self, engine: Engine, profile: Profile, traffic: Traffic) -> Engine:
        engine.options["max_wait_s"] = self.max_wait_s
        engine.options["reorders"] = True
        return engine


@inlined
def may_overtake(engine: Engine, index: int) -> bool:
    blocked = queue.first_of(engine, queue.NEEDS_SLOT)
    if blocked == NONE or queue.earlier(engine, index, blocked) == index:
        return True
    return engine.step.end_s - engine.requests[blocked].arrival_s < engine.options.max_wait_s
