"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
_LINE_EVERY_S = 5.0


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, description, total, console=Console(stderr=True), transient=True)
        return
    last_line_s = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_line_s >= _LINE_EVERY_S:
            last_line_s = time.monotonic()
            note(f"{description}: {done:,} of {total:,}")
