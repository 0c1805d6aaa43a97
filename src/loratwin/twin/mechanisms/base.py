"""The three places where a mechanism can change a run."""

from typing import ClassVar

from loratwin.files import Frozen
from loratwin.profile import Profile
from loratwin.twin.state import Engine
from loratwin.workload import Traffic


class Mechanism(Frozen):
    name: ClassVar[str]
    # Mechanisms that decide the same thing cannot be combined.
    decides: ClassVar[str]

    def adjust(self, profile: Profile, slots: int, max_rank: int) -> Profile:
        """Change the costs or the memory."""
        return profile

    def configure(self, engine: Engine, profile: Profile, traffic: Traffic) -> Engine:
        """Switch on its part of the compiled loop. `profile` is as it was before `adjust`."""
        return engine

    def control(self, engine: Engine, time_s: float) -> float | None:
        """Steer a paused run, first at time zero. Returns when to be called next, if ever."""
        return None
