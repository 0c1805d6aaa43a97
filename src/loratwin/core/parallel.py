"""Running simulations side by side. The twin's kernels release the GIL, so threads are enough."""

import os
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")
# More threads would only queue for the GIL, and each holds a replay in memory.
_MOST_THREADS = 4


def in_background(function: Callable[[], Answer]) -> Callable[[], Answer]:
    """Start `function`, and return what waits for its answer."""
    pool = ThreadPool(1)
    result = pool.apply_async(function)
    pool.close()
    return result.get


def in_parallel(function: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """The answers in order. A `ThreadPool`'s threads are daemons, so Ctrl-C need not wait."""
    threads = min(len(items), _MOST_THREADS, os.cpu_count() or 1)
    if threads < 2:
        return list(map(function, items))
    with ThreadPool(threads) as pool:
        return pool.map(function, items, chunksize=1)
