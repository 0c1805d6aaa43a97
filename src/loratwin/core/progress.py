"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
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


@contextmanager
def ticking(describe: Callable[[], str]) -> Iterator[None]:
    """Say what `describe` returns while the block runs, unless it is soon over."""
    on_terminal, is_done, began_s = sys.stderr.isatty(), threading.Event(), time.monotonic()

    def tick() -> None:
        while not is_done.wait(0.5 if on_terminal else _LINE_EVERY_S):
            line = f"{describe()} ({time.monotonic() - began_s:.0f} s)"
            print(line, end="\x1b[K\r" if on_terminal else "\n", file=sys.stderr, flush=True)

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
        print("\x1b[K" * on_terminal, end="", file=sys.stderr, flush=True)


@contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Yields a function to call with the stage in progress, once for each of its steps."""
    stage, steps = "Working", 0

    def report(name: str) -> None:
        nonlocal stage, steps
        stage, steps = name, steps + 1 if name == stage else 1

    with ticking(lambda: stage + f", step {steps}" * (steps > 1)):
        yield report
