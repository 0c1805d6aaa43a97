"""One server start, and everything that it allows to be measured."""

from pathlib import Path

from loratwin.measure.live.settings import ProfilingSettings


def measure_start(settings: ProfilingSettings, start_name: str, work_folder: str | Path) -> None:
    raise NotImplementedError
