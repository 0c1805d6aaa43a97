"""The one exception that users see, and the checks that raise it."""

import math
import numbers


class InputError(ValueError):
    """Bad input. The message names the file, row or key, and the mend."""


def explain(error: InputError | OSError | MemoryError) -> str:
    """One line for a failure that is the input's or the machine's, and no bug."""
    if isinstance(error, MemoryError):
        return "Error: Out of memory. Give a smaller input, or more memory."
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"Error: {where}{error.strerror or error}. Check the path and the free space."
    return f"Error: {error}"


def require_whole(name: str, value: object, low: int, high: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_whole and low <= value <= high):  # type: ignore[operator]
        raise InputError(f"{name} is {value}: give a whole number from {low:,} to {high:,}.")


def require_between(name: str, value: float, low: float, high: float) -> None:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and low <= value <= high):
        raise InputError(f"{name} is {value}: give a number from {low:,.10g} to {high:,.10g}.")
