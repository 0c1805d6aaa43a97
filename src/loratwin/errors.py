"""The one exception that users see, and the checks that raise it."""

import math
import numbers


class InputError(ValueError):
    """Bad input. The message names the file, row or key, and the mend."""


def require_whole(name: str, value: object, low: int, high: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_whole and low <= value <= high):  # type: ignore[operator]
        raise InputError(f"{name} is {value}: give a whole number from {low:,} to {high:,}.")


def require_between(name: str, value: float, low: float, high: float) -> None:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and low <= value <= high):
        raise InputError(f"{name} is {value}: give a number from {low:,.10g} to {high:,.10g}.")
