"""Requests as columns, and the limits on every kind of traffic."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from loratwin.errors import InputError

BASE_MODEL = -1  # the adapter number of a request that uses none
BATCH_REQUESTS = 16_384

MAX_ADAPTERS = 100_000
MAX_DURATION_S = 31 * 86_400
MAX_RANK = 512
MAX_REQUESTS = 50_000_000
MAX_TOKENS = 10_000_000


class Requests(NamedTuple):
    """Requests in order of arrival."""

    arrival_s: NDArray[np.float64]
    adapter: NDArray[np.int32]
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]

    def take(self, rows: slice | NDArray) -> "Requests":
        return Requests._make(column[rows] for column in self)

    def batches(self) -> Iterator["Requests"]:
        for start in range(0, len(self.arrival_s), BATCH_REQUESTS):
            yield self.take(slice(start, start + BATCH_REQUESTS))


def empty_requests(size: int) -> Requests:
    return Requests(np.empty(size), *np.empty((3, size), dtype=np.int32))


def numbers_between(name: str, values: ArrayLike, low: float, high: float) -> NDArray[np.float64]:
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be a list of numbers.") from error
    if array.ndim != 1:
        raise InputError(f"{name} must be a flat list of numbers.")
    outside = ~((array >= low) & (array <= high))
    if outside.any():
        raise InputError(
            f"{name} has {array[outside][0]:g}: give numbers from {low:,} to {high:,}."
        )
    return array


def whole_numbers_between(name: str, values: ArrayLike, low: int, high: int) -> NDArray[np.int32]:
    array = numbers_between(name, values, low, high)
    whole = array.astype(np.int32)
    if (whole != array).any():
        raise InputError(f"{name} has {array[whole != array][0]:g}: give whole numbers.")
    return whole


def checked_ranks(ranks: ArrayLike) -> NDArray[np.int32]:
    array = whole_numbers_between("ranks", ranks, 1, MAX_RANK)
    if len(array) > MAX_ADAPTERS:
        raise InputError(f"{len(array):,} adapters are over the limit of {MAX_ADAPTERS:,}.")
    return array
