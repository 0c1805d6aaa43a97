"""Admitting requests whose adapter is already on the GPU before those that need a load."""

from loratwin.compiled import inlined
from loratwin.profile import Profile
from loratwin.twin import queue, rings
from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.state import NONE, Engine
from loratwin.workload import Traffic


class ResidentFirst(Mechanism):
    name = "resident-first"
    decides = "the order of admission"
    enabled: bool = True

    def configure(self, engine: Engine, profile: Profile, traffic: Traffic) -> Engine:
        engine.options["resident_first"] = self.enabled
        engine.options["reorders"] |= self.enabled
        return engine


@inlined
def first_resident(engine: Engine, otherwise: int) -> int:
    first = queue.first_of(engine, queue.HAS_SLOT)
    number = rings.longest_idle(engine, rings.GPU)
    while number != rings.anchor_of(engine, rings.GPU):
        first = queue.earlier(engine, first, engine.adapters[number].first_waiting)
        number = engine.adapters[number].newer
    return otherwise if first == NONE else first
