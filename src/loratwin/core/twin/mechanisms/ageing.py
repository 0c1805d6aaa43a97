"""A limit on how long busy adapters may overtake a request that waits for a slot."""

from pydantic import Field

from loratwin.core.compiled import inlined
from loratwin.core.profile import Profile
from loratwin.core.twin import waiting_queue
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.state import NONE, Replica
from loratwin.core.workload import Traffic


class Ageing(Mechanism):
    """After `max_wait_s`, nothing later is admitted, so it gets the next slot to drain."""

    name = "ageing"
    decides = "the order of admission"
    max_wait_s: float = Field(default=2.0, ge=0)

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        replica.options["max_wait_s"] = self.max_wait_s
        replica.options["reorders"] = True


@inlined
def may_overtake(replica: Replica, index: int) -> bool:
    blocked = waiting_queue.first_of(replica, waiting_queue.NEEDS_SLOT)
    if blocked == NONE or waiting_queue.earlier(replica, index, blocked) == index:
        return True
    return replica.step.end_s - replica.requests[blocked].arrival_s < replica.options.max_wait_s
