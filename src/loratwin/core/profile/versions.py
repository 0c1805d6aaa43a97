"""The vLLM versions whose scheduler the twin matches step by step, and how they differ."""

import re
from functools import cache

from loratwin.core.errors import InputError
from loratwin.core.progress import note

_BEHAVIOURS = {
    "0.8.5": {"reserve_whole_sequence": False, "finishing_holds_slot": False},
    "0.32.0": {"reserve_whole_sequence": True, "finishing_holds_slot": False},
    "0.35.0": {"reserve_whole_sequence": True, "finishing_holds_slot": True},
    "0.36.0": {"reserve_whole_sequence": True, "finishing_holds_slot": True},
}
CHECKED_VERSIONS = tuple(_BEHAVIOURS)
_RELEASE = re.compile(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?[\w.+-]{0,60}")


def scheduler_behaviour(version: str) -> dict[str, bool]:
    """The `EngineSettings` keys that follow from the version, or from the nearest checked one."""
    return dict(_BEHAVIOURS[_nearest_checked(version)])


def frees_unkeyed_blocks_first(version: str) -> bool:
    """Whether a freed block that is not full is reused before any cached one."""
    return _nearest_checked(version) != "0.8.5"


def reports_waiting_adapters(version: str) -> bool:
    """Whether `/metrics` lists an adapter whose requests all wait.

    From 0.11.1, the API server learns of a request's adapter only with its first token.
    """
    return release_or_newest(version) < (0, 11, 1)


def keeps_more_checkpoints(version: str) -> bool:
    """Whether prefix caching also saves a prompt's very end, and an answer's latest state."""
    return release_or_newest(version) >= (0, 35)


def defers_copies(version: str) -> bool:
    """Whether a cached state cannot be hit in a step that saves the same state again."""
    return release_or_newest(version) < (0, 36)


def has_priorities(version: str) -> bool:
    """Whether it is known to schedule by priority, and to take one from a request's header."""
    return release_or_newest(version) >= (0, 32)


def goes_on_after_own_preemption(version: str) -> bool:
    """Whether a step still takes the requests after one that had to preempt itself."""
    return _nearest_checked(version) != "0.32.0"


def has_async_by_default(version: str, drafts_ngrams: bool = False) -> bool:
    return release_or_newest(version) >= ((0, 36) if drafts_ngrams else (0, 14))


def caches_prefixes_by_default(version: str, has_state: bool) -> bool:
    return release_or_newest(version) >= ((0, 32) if has_state else (0, 8))


def version_warning(version: str) -> str | None:
    """None for a version from the oldest checked one to the newest."""
    oldest, *_, newest = CHECKED_VERSIONS
    if _RELEASE.fullmatch(version) and release(oldest) <= release(version) <= release(newest):
        return None
    return (
        f"The twin has been checked against vLLM's scheduler from {oldest} to {newest}, and this "
        f"is vLLM {version}. It follows {_nearest_checked(version)} unless the profile's "
        "engine settings say otherwise."
    )


@cache
def warn_once_if_unchecked(version: str) -> None:
    if warning := version_warning(version):
        note(f"Warning: {warning}")


@cache
def _nearest_checked(version: str) -> str:
    def position(of: str) -> int:
        major, minor, _ = release_or_newest(of)
        return 1000 * major + minor

    return min(CHECKED_VERSIONS, key=lambda checked: abs(position(checked) - position(version)))


def release(version: str) -> tuple[int, ...]:
    """Its three numbers, for comparing."""
    found = _RELEASE.fullmatch(version)
    if not found:
        raise InputError(f"The vLLM version is {version!r}. Give one such as 0.32.0.")
    return tuple(int(number or 0) for number in found.groups())


def release_or_newest(version: str) -> tuple[int, ...]:
    """A server may call its version anything, such as `dev`."""
    return release(version if _RELEASE.fullmatch(version) else CHECKED_VERSIONS[-1])
