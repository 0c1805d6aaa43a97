"""The least whole number that passes a test, if all above it do too."""

from collections.abc import Callable

from loratwin.core.profile.schema import MOST_SLOWER


def lowest_count(fits: Callable[[int], bool], least: int, guess: int, most: int) -> int | None:
    """By galloping from `guess`, and then bisecting."""
    failing, fitting = least - 1, most + 1
    count, stride = min(max(guess, least), most), max(1, guess // 8)
    while failing + 1 < fitting:
        failing, fitting = (failing, count) if fits(count) else (count, fitting)
        if fitting > most:
            count = min(most, failing + stride)
        else:
            count = max(fitting - stride, (failing + fitting) // 2)
        stride *= 2
    return fitting if fitting <= most else None


def most_slower(holds: Callable[[float], bool], margin: float, holds_there: bool) -> float:
    """How much slower a server may be, to a whole percent. `holds` must be true of 0."""
    margin_pct = int(100 * margin + 1e-9)
    least, most = (margin_pct + 1, int(100 * MOST_SLOWER)) if holds_there else (1, margin_pct - 1)
    first_pct = lowest_count(lambda pct: not holds(pct / 100), least, 2 * margin_pct, most)
    return max(((first_pct or max(least, most + 1)) - 1) / 100, holds_there * margin)
