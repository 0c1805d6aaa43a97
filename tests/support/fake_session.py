"""A very short profiling session against `fake_vllm.py`."""

import sys
import tempfile
from pathlib import Path

import psutil

from loratwin.measure.live import ProfilingSettings, measure_start, start_plan, timed_runs

START = "slots2-rank32"


def shorten(set_item, set_attribute):
    quick = start_plan._EFFORTS["cpu", "quick"]
    brief = quick._replace(batches=(1, 2), queues=(2,), run_s=1, probe_s=1)
    layout = brief.layouts[0]._replace(fit_loads=(0.5,), test_loads=(0.6,))
    set_item(start_plan._EFFORTS, ("cpu", "quick"), brief._replace(layouts=(layout,)))
    set_attribute(timed_runs, "probe_capacity", lambda _: 30.0)
    set_attribute(timed_runs, "MAX_CLIENT_LAG_MS", 60_000)  # the machine may be busy


class FakeSession:
    def __init__(self, home, monkeypatch=None):
        self.home, self.work, self.vllm = home, home / "work", home / "bin" / "vllm"
        if monkeypatch is None:
            return
        self.vllm.parent.mkdir(parents=True)
        script = Path(__file__).with_name("fake_vllm.py")
        for path in (self.vllm, self.vllm.with_name("python")):
            path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{script}" "$@"\n')
            path.chmod(0o755)
        (home / "fault").write_text("")
        monkeypatch.setenv("FAKE_VLLM", str(home))
        monkeypatch.setenv("TMPDIR", str(home))  # its own device locks
        monkeypatch.setattr(tempfile, "tempdir", None)
        shorten(monkeypatch.setitem, monkeypatch.setattr)

    def settings(self, **changes):
        usual = {"model": "micro", "device": "cpu", "effort": "quick", "vllm": str(self.vllm)}
        return ProfilingSettings(**usual | changes)

    def measure(self, fault="", **changes):
        (self.home / "fault").write_text(fault)
        measure_start(self.settings(**changes), START, self.work)

    @property
    def starts(self):
        return len((self.home / "pids").read_text().splitlines())

    @property
    def survivors(self):
        pids = set(map(int, (self.home / "pids").read_text().split()))
        alive = (p for p in psutil.process_iter(["status"]) if p.pid in pids)
        return [p.pid for p in alive if p.info["status"] not in (None, psutil.STATUS_ZOMBIE)]


if __name__ == "__main__":
    shorten(dict.__setitem__, setattr)
    FakeSession(Path(sys.argv[1])).measure("hangs")
