"""What a run must achieve to count as serving its traffic."""

from dataclasses import dataclass
from typing import Protocol

from loratwin.errors import require_between
from loratwin.twin import SERVED_SHARE, Outcome


class Criterion(Protocol):
    def accepts(self, outcome: Outcome) -> bool: ...


@dataclass(frozen=True)
class ServedShare:
    """The paper's rule: finished requests carry at least `share` of the tokens offered."""

    share: float = SERVED_SHARE

    def __post_init__(self) -> None:
        require_between("share", self.share, 0.01, 1)

    def accepts(self, outcome: Outcome) -> bool:
        return outcome.status != "no_memory" and outcome.served_share >= self.share
