"""Requests as columns, and the limits on every kind of traffic."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from loratwin.core.errors import InputError

BASE_MODEL = -1  # the adapter number of a request that uses none
BATCH_REQUESTS = 16_384

MAX_ADAPTERS = 100_000
MAX_DURATION_S = 31 * 86_400
MAX_RANK = 512
MAX_REQUESTS = 50_000_000
MAX_TOKENS = 10_000_000


class Prefixes(NamedTuple):
    """What each request shares with others. `prefixes.py` makes these, and defines a strand."""

    strand: NDArray[np.int32]  # the last that it shares, or 0
    shared_tokens: NDArray[np.int32]
    strands: NDArray  # the parent and start of every strand


class Arrivals(NamedTuple):
    """Requests as the compiled twin takes them. The last two columns may be empty."""

    arrival_s: NDArray[np.float64]
    adapter: NDArray[np.int32]
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    strand: NDArray[np.int32]
    shared_tokens: NDArray[np.int32]


NO_ARRIVALS = Arrivals(np.empty(0), *np.empty((5, 0), np.int32))


class _Columns(NamedTuple):
    arrival_s: NDArray[np.float64]
    adapter: NDArray[np.int32]
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]


class Requests(_Columns):
    """Requests in order of arrival.

    It unpacks into the four columns that every request has. Optional columns are attributes, which
    its methods carry along.
    """

    prefixes: Prefixes | None = None

    def with_prefixes(self, prefixes: Prefixes | None) -> "Requests":
        requests = Requests(*self)
        requests.prefixes = prefixes
        return requests

    def _replace(self, **columns: NDArray) -> "Requests":  # type: ignore[override,misc,unused-ignore]
        return super()._replace(**columns).with_prefixes(self.prefixes)

    def take(self, rows: slice | NDArray) -> "Requests":
        taken = Requests._make(column[rows] for column in self)
        if self.prefixes is not None:
            strand, shared_tokens, strands = self.prefixes
            taken.prefixes = Prefixes(strand[rows], shared_tokens[rows], strands)
        return taken

    def batches(self) -> Iterator["Requests"]:
        for start in range(0, len(self.arrival_s), BATCH_REQUESTS):
            yield self.take(slice(start, start + BATCH_REQUESTS))

    def arrivals(self) -> Arrivals:
        if self.prefixes is None:
            return Arrivals(*self, NO_ARRIVALS.strand, NO_ARRIVALS.shared_tokens)
        shared_tokens = np.minimum(self.prefixes.shared_tokens, self.prompt_tokens)
        # For a strided column, numba would compile the twin a second time.
        return Arrivals(*self, np.ascontiguousarray(self.prefixes.strand), shared_tokens)


def empty_requests(size: int) -> Requests:
    return Requests(np.empty(size), *np.empty((3, size), dtype=np.int32))


def numbers_between(name: str, values: ArrayLike, low: float, high: float) -> NDArray[np.float64]:
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be a list of numbers.") from error
    _require_all_between(name, array, low, high)
    return array


def whole_numbers_between(name: str, values: ArrayLike, low: int, high: int) -> NDArray[np.int32]:
    if isinstance(values, np.ndarray) and values.dtype.kind == "i":
        _require_all_between(name, values, low, high)
        return values.astype(np.int32)
    array = numbers_between(name, values, low, high)
    whole = array.astype(np.int32)
    if (whole != array).any():
        raise InputError(f"{name} has {array[whole != array][0]:g}: give whole numbers.")
    return whole


def _require_all_between(name: str, array: NDArray, low: float, high: float) -> None:
    if array.ndim != 1:
        raise InputError(f"{name} must be a flat list of numbers.")
    if len(array) and not low <= array[array.argmin()] <= array[array.argmax()] <= high:
        outside = array[~((array >= low) & (array <= high))]
        raise InputError(f"{name} has {outside[0]:g}: give numbers from {low:,} to {high:,}.")


def checked_ranks(ranks: ArrayLike) -> NDArray[np.int32]:
    array = whole_numbers_between("ranks", ranks, 1, MAX_RANK)
    if len(array) > MAX_ADAPTERS:
        raise InputError(f"{len(array):,} adapters are over the limit of {MAX_ADAPTERS:,}.")
    return array


def by_adapter(name: str, values: ArrayLike | None, adapters: int) -> NDArray | None:
    if values is None:
        return None
    if np.shape(values) != (adapters,):
        raise InputError(f"Give {name} as one number for each adapter.")
    return np.asarray(values, float)
