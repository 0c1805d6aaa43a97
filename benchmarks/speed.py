"""Time the twin on one core, request generation and all summary figures included.

A machine's speed can swing, so two things are only ever compared in turns within one run.
"""

import argparse
import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from commits import environment_at

import loratwin as lt

PROFILE = "h100-64gb-llama-3.1-8b"
SCENARIO = lt.Scenario((0.4, 0.05, 0.0125), (8, 16, 16))
SYSTEM_PROMPT_TOKENS, REPLICAS = 128, 16
SECONDS_PER_CASE, TURNS, SECONDS_PER_TURN = 2.0, 21, 0.1


class Case(NamedTuple):
    adapters: int
    slots: int
    hours: int = 1

    def __str__(self) -> str:
        return f"{self.adapters:>5} / {self.slots:<3}"


HEADLINE = [Case(16, 16), Case(160, 64), Case(384, 64)]
CASES = [*HEADLINE, *(case._replace(hours=10) for case in HEADLINE)]
CASES += [Case(4000, 64), Case(4000, 64, hours=10)]


def timed(run: Callable[[], lt.Outcome], seconds: float) -> tuple[float, int]:
    """The median CPU seconds of a run, and its requests. The first run only warms up."""
    times_s: list[float] = []
    while len(times_s) < 4 or sum(times_s[1:]) < seconds:
        start_s = time.process_time()
        arrived = int(run().summary()["arrived"])
        times_s.append(time.process_time() - start_s)
    return statistics.median(times_s[1:]), arrived


def stock(case: Case, seconds: float = SECONDS_PER_TURN) -> tuple[float, int]:
    setting = (lt.load_profile(PROFILE), SCENARIO, case.adapters, case.slots, 3600 * case.hours)
    return timed(partial(lt.simulate_scenario, *setting), seconds)


def with_system_prompts(case: Case, caching: bool) -> tuple[float, int]:
    profile, server = lt.load_profile(PROFILE), lt.ServerConfig(case.slots, prefix_caching=caching)
    draw = lt.Scenario(SCENARIO.rates_per_s, SCENARIO.ranks, SYSTEM_PROMPT_TOKENS).workload
    return timed(
        lambda: lt.simulate(profile, draw(case.adapters, profile.lengths), server), SECONDS_PER_TURN
    )


def behind_scorers(case: Case) -> tuple[float, int]:
    """Each replica gets as much traffic as the case's one server, for a quarter of the time."""
    profile, servers = lt.load_profile(PROFILE), [lt.ServerConfig(case.slots)] * REPLICAS
    scenario = lt.Scenario(tuple(REPLICAS * rate for rate in SCENARIO.rates_per_s), SCENARIO.ranks)
    draw = partial(scenario.workload, case.adapters, profile.lengths, 900)
    return timed(lambda: lt.simulate_fleet(profile, draw(), servers, "scorers"), SECONDS_PER_TURN)


def in_turns(first: Callable[[], tuple], second: Callable[[], tuple]) -> str:
    """Both median times, and the median ratio of the first's time per request to the second's."""
    turns = [(*first(), *second()) for _ in range(TURNS)]
    first_s, _, second_s, _ = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(a_s / a / (b_s / b) for a_s, a, b_s, b in turns)
    return f"{1e3 * first_s:>11.2f}{1e3 * second_s:>11.2f}{ratio:>9.2f}"


def size_line(case: Case) -> str:
    median_s, arrived = stock(case, SECONDS_PER_CASE)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_mb = peak_kib / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return (
        f"{case}{case.hours:>6}{arrived:>12,}{1e3 * median_s:>11.2f}"
        f"{1e9 * median_s / arrived:>12.0f}{peak_mb:>9.0f}"
    )


@contextmanager
def package_at(commit: str) -> Iterator[Callable[[Case], tuple]]:
    """Times cases in a process that has the package as it was at `commit`."""
    with subprocess.Popen(
        [sys.executable, __file__, "--worker"],
        env=environment_at(commit),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:

        def ask(case: Case) -> tuple:
            assert worker.stdin and worker.stdout
            print(*case, file=worker.stdin, flush=True)
            return tuple(map(float, worker.stdout.readline().split()))

        yield ask


def print_sizes() -> None:
    print("\n    N / G   hours    requests  median ms  ns/request  peak MB")
    # A fresh process for each case, so that the peak memory is its own.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        pool.submit(stock, HEADLINE[0]).result()  # compiles
        for line in pool.map(size_line, CASES):
            print(line, flush=True)


def print_features() -> None:
    print(f"\nPrefix caching, with system prompts of {SYSTEM_PROMPT_TOKENS} tokens")
    print("    N / G        on ms     off ms    ratio")
    for case in HEADLINE:
        on, off = (partial(with_system_prompts, case, caching) for caching in (True, False))
        print(f"{case}{in_turns(on, off)}", flush=True)
    print(f"\n{REPLICAS} replicas behind scorers, with the ratio taken per request")
    print("    N / G     fleet ms     one ms    ratio")
    for case in HEADLINE:
        print(f"{case}{in_turns(partial(behind_scorers, case), partial(stock, case))}", flush=True)


def print_against(commit: str) -> None:
    with package_at(commit) as then:
        print(f"\nAgainst {commit}\n    N / G      then ms     now ms     gain")
        for case in HEADLINE:
            print(f"{case}{in_turns(partial(then, case), partial(stock, case))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also time that commit's twin")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        for line in sys.stdin:
            print(*stock(Case(*map(int, line.split()))), flush=True)
        return
    if hasattr(os, "sched_setaffinity"):  # cores can differ in speed
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(f"{PROFILE}, rates {SCENARIO.rates_text}, ranks {SCENARIO.ranks_text}")
    print(f"Python {platform.python_version()} on {platform.machine()}")
    print_sizes()  # first, since a new process inherits this one's peak memory
    print_features()
    if arguments.against:
        print_against(arguments.against)


if __name__ == "__main__":
    main()
