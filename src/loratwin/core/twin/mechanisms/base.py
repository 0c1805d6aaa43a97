"""The three places where a mechanism can change a run."""

from typing import ClassVar

from loratwin.core.profile import Profile
from loratwin.core.storage.files import Frozen
from loratwin.core.twin.state import Replica
from loratwin.core.workload import Traffic


class Mechanism(Frozen):
    name: ClassVar[str]
    # Mechanisms that decide the same thing cannot be combined.
    decides: ClassVar[str]

    @property
    def needs_all_arrivals(self) -> bool:
        """If so it works on one server only, since a router decides what a replica will get."""
        return False

    @property
    def kernels_follow_batch(self) -> bool:
        """Whether a step pays the costs of slots only for the adapters that it holds."""
        return False

    def adjust(self, profile: Profile, slots: int, max_rank: int) -> Profile:
        """Change the costs or the memory."""
        return profile

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        """Switch on its part of `hooks.py`. `profile` is as it was before `adjust`."""

    def control(self, replica: Replica, time_s: float) -> float | None:
        """Steer a paused run, first at time zero. Returns when to be called next, if ever."""
        return None
