"""One result of the node check."""

from collections.abc import Iterable
from typing import NamedTuple

from loratwin.core.errors import InputError


class Finding(NamedTuple):
    topic: str
    seen: str
    mend: str | None = None  # only a failure has one

    def __str__(self) -> str:
        return f"{self.topic}: {self.seen}." + (f" {self.mend}" if self.mend else "")


def require_passed(findings: Iterable[Finding]) -> None:
    """Raise one error with a line for each failure."""
    failures = [str(finding) for finding in findings if finding.mend]
    if len(failures) > 1:
        failures.insert(0, f"This node fails {len(failures)} of the checks for profiling.")
    if failures:
        raise InputError("\n  ".join(failures))
