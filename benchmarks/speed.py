"""Time the twin on one core, request generation and all summary figures included."""

import multiprocessing
import platform
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from loratwin.profile import load_profile
from loratwin.twin import compile_now, simulate_scenario
from loratwin.workload import Scenario

PROFILE = "h100-64gb-llama-3.1-8b"
SCENARIO = Scenario((0.4, 0.05, 0.0125), (8, 16, 16))
SECONDS_PER_CASE = 2.0


class Case(NamedTuple):
    adapters: int
    slots: int
    hours: int = 1
    papers_twin_s: float | None = None  # measured once, on two cores of an AMD EPYC


CASES = [
    Case(16, 16, papers_twin_s=2.3),
    Case(160, 64, papers_twin_s=23),
    Case(384, 64, papers_twin_s=146),
    Case(16, 16, hours=10),
    Case(160, 64, hours=10),
    Case(384, 64, hours=10),
    Case(4000, 64),
    Case(4000, 64, hours=10),
]


def measure(case: Case) -> str:
    profile = load_profile(PROFILE)
    compile_now()
    times_s: list[float] = []
    while len(times_s) < 3 or sum(times_s) < SECONDS_PER_CASE:
        start_s = time.perf_counter()
        outcome = simulate_scenario(profile, SCENARIO, case.adapters, case.slots, 3600 * case.hours)
        arrived = int(outcome.summary()["arrived"])
        del outcome
        times_s.append(time.perf_counter() - start_s)
    median_s = statistics.median(times_s)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_mb = peak_kib / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    speed_up = f"{case.papers_twin_s / median_s:,.0f}×" if case.papers_twin_s else ""
    return (
        f"{case.adapters:>5} / {case.slots:<3}{case.hours:>6}{arrived:>12,}{1e3 * median_s:>11.2f}"
        f"{1e9 * median_s / arrived:>12.0f}{peak_mb:>9.0f}{speed_up:>12}"
    )


def main() -> None:
    print(f"{PROFILE}, rates {SCENARIO.rates_text}, ranks {SCENARIO.ranks_text}")
    print(f"Python {platform.python_version()} on {platform.machine()}\n")
    print("    N / G   hours    requests  median ms  ns/request  peak MB  vs. paper's")
    # A fresh process for each case, so that the peak memory is its own.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        pool.submit(compile_now).result()
        for line in pool.map(measure, CASES):
            print(line, flush=True)


if __name__ == "__main__":
    main()
