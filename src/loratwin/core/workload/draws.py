"""Compiled drawing of Poisson requests."""

import numpy as np
from numpy.typing import NDArray

from loratwin.core.compiled import inlined, kernel
from loratwin.core.workload.requests import BASE_MODEL

_LOW_32_BITS = np.uint64(2**32 - 1)
_1, _32 = np.uint64(1), np.uint64(32)


def alias_table(shares: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """Walker's table: column i stays i with chance `keep[i]`, and otherwise becomes `alias[i]`."""
    keep, alias = shares * len(shares), np.arange(len(shares), dtype=np.int32)
    _pair_columns(keep, alias, keep.argsort(kind="stable"))
    return keep, alias


@kernel
def _pair_columns(keep: NDArray, alias: NDArray, ascending: NDArray) -> None:
    low, high = 0, len(keep) - 1
    while low < high:
        donor = ascending[high]
        if keep[donor] < 1:  # it gave too much, so the next donor tops it up
            high -= 1
            short, donor = donor, ascending[high]
        else:
            short = ascending[low]
            low += 1
        alias[short] = donor
        keep[donor] -= 1 - keep[short]


@inlined
def splitmix(key: np.uint64 | int, counter: int) -> np.uint64:
    bits = key + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def draw_requests(
    arrival_s: NDArray,
    adapter: NDArray,
    prompt_tokens: NDArray,
    output_tokens: NDArray,
    key: np.uint64,
    drawn: int,
    now_s: float,
    mean_gap_s: float,
    keep: NDArray,
    alias: NDArray,
    deck: NDArray,
) -> None:
    """Fill the four columns. On entry `arrival_s` holds exponential gaps of mean 1.

    `deck` holds pairs of lengths, the output's above the prompt's, and is shuffled as it is dealt.
    Request i's lengths depend on the seed and i alone, so all cells of a sweep share their noise.
    """
    cards = np.uint64(len(deck))
    top = np.uint64(drawn) % cards
    for i in range(len(arrival_s)):
        now_s += arrival_s[i] * mean_gap_s
        arrival_s[i] = now_s
        bits = splitmix(key, drawn + i)
        spot = (bits >> _32) * np.uint64(len(keep))
        column = spot >> _32
        other = alias[column]
        stays = np.int64(spot & _LOW_32_BITS) < keep[column] * 2.0**32
        adapter[i] = BASE_MODEL + other + stays * (np.int64(column) - other)
        card = top + (((bits & _LOW_32_BITS) * (cards - top)) >> _32)
        pair = deck[card]
        deck[card], deck[top] = deck[top], pair
        prompt_tokens[i], output_tokens[i] = pair & _LOW_32_BITS, pair >> 32
        top = top + _1 if top + _1 < cards else np.uint64(0)
