"""The most, or the fewest, that passes a test whose answer changes only once."""

from collections.abc import Callable

from loratwin.core.profile.schema import MOST_SLOWER


def highest_count(
    passes: Callable[[int], bool], least: int, guess: int, most: int, within: float = 0.0
) -> int | None:
    """By galloping from `guess`, and then bisecting until `within` that share of the answer."""
    passing, failing = least - 1, most + 1
    count, stride = min(max(guess, least), most), max(1, guess // 8)
    while failing - passing > max(1, within * passing * (least <= passing < failing <= most)):
        passing, failing = (count, failing) if passes(count) else (passing, count)
        if failing > most:
            count = min(most, passing + stride)
        else:
            count = max(failing - stride, (passing + failing) // 2)
        stride *= 2
    return passing if passing >= least else None


def lowest_count(fits: Callable[[int], bool], least: int, guess: int, most: int) -> int | None:
    failing = highest_count(lambda count: not fits(count), least, guess, most)
    fitting = least if failing is None else failing + 1
    return fitting if fitting <= most else None


def most_slower(holds: Callable[[float], bool], margin: float, holds_there: bool) -> float:
    """How much slower a server may be, to a whole percent. `holds` must be true of 0."""
    margin_pct = int(100 * margin + 1e-9)
    least, most = (margin_pct + 1, int(100 * MOST_SLOWER)) if holds_there else (1, margin_pct - 1)
    found_pct = highest_count(lambda pct: holds(pct / 100), least, 2 * margin_pct, most)
    return max((found_pct or 0) / 100, holds_there * margin)
