"""Stops the session given as the argument, and its descendants, when standard input closes.

It runs as a process of its own. The pipe closes however the profiler ends, even by SIGKILL.
"""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil

_GRACE_S = 10


def _members(session: int, known: set[psutil.Process]) -> set[psutil.Process]:
    members = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_member = process in known or os.getsid(process.pid) == session
            if is_member and process.status() != psutil.STATUS_ZOMBIE:
                members |= {process, *process.children(recursive=True)}
    return members


def _stop(session: int) -> None:
    members = _members(session, set())
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in members:
            with suppress(psutil.Error):
                process.send_signal(number)
        deadline_s = time.monotonic() + _GRACE_S
        while (members := _members(session, members)) and time.monotonic() < deadline_s:
            time.sleep(0.05)


if __name__ == "__main__":
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)  # Slurm signals every process of a job
    sys.stdin.buffer.read()
    _stop(int(sys.argv[1]))
