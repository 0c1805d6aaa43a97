"""Admitting requests whose adapter is already on the GPU before those that need a load."""

from loratwin.core.compiled import inlined
from loratwin.core.profile import Profile
from loratwin.core.twin import idle_adapters, waiting_queue
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.state import NONE, Replica
from loratwin.core.workload import Traffic


class ResidentFirst(Mechanism):
    name = "resident-first"
    decides = "the order of admission"
    enabled: bool = True

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        replica.options["resident_first"] = self.enabled
        replica.options["reorders"] |= self.enabled


@inlined
def first_resident(replica: Replica, otherwise: int) -> int:
    first = waiting_queue.first_of(replica, waiting_queue.HAS_SLOT)
    number = idle_adapters.longest_idle(replica, idle_adapters.GPU)
    while number != idle_adapters.anchor_of(replica, idle_adapters.GPU):
        first = waiting_queue.earlier(replica, first, replica.adapters[number].first_waiting)
        number = replica.adapters[number].newer
    return otherwise if first == NONE else first
