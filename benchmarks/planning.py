"""Time `loratwin plan` and `check` on made-up logs of 1,000 adapters, from start to report."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from commits import environment_at

from loratwin.core.profile import load_profile
from loratwin.paper.studies.logs import Mix

PROFILE = "h100-64gb-llama-3.1-8b"
PLAN, CHECK = f"plan log.csv --profile {PROFILE}", "check log.csv --plan plan"
EARLIER = {PLAN: f"{PLAN} --out then", CHECK: "check log.csv --plan then --out then-check"}
DAY = (
    "plan day.csv --gpu-type h100-sxm --model llama-3.1-8b --ttft-p99 10s "
    "--tier paid:ttft-p99=1s,tpot=25ms"
)
GPU_TYPES = ("l40s", "a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200-sxm")
# Beside a million rows in an hour: a tenth of the rows at that rate, and a tenth of the GPUs.
SMALLER = {"the rows": (100_000, 0.1), "the GPUs": (100_000, 1.0)}


class Timed(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float
    servers: int

    def __str__(self) -> str:
        return "{:.1f} s of CPU, {:.1f} s in all, {:,.0f} MB, {} servers".format(*self)


def write_log(folder: str, rows: int, hours: float) -> None:
    mix = Mix(1000, rows / (3600 * hours), zipf=1.0, ranks=(8, 8, 16, 32), gap_cv=1.5)
    log = mix.log(load_profile(PROFILE), 3600 * hours)
    table = pd.DataFrame(log.requests._asdict()).rename(columns={"arrival_s": "time"})
    table["rank"] = log.ranks[table.adapter]
    table["adapter"] = pd.Categorical.from_codes(table.adapter, log.names)
    table["time"] = np.round(table.time + 1.8e9, 3)
    table.to_csv(Path(folder, "log.csv"), index=False)


def write_day(folder: str) -> None:
    """700,000 requests of 300 tenants, of which a fifth pay. The peak is nine times the night."""
    log = Mix(300, 700_000 / 86_400, zipf=1.0, ranks=(8, 16, 16, 32, 64)).log(
        load_profile(PROFILE), 86_400
    )
    hours = np.linspace(0, 24, 1441)
    passed = np.cumsum(0.12 + np.exp(-0.5 * ((hours - 14.5) / 3) ** 2))
    table = pd.DataFrame(log.requests._asdict()).rename(columns={"arrival_s": "time"})
    table["time"] = np.interp(table.time / 86_400, passed / passed[-1], 3600 * hours).round(3)
    table["prompt_tokens"] *= 5
    table["rank"], table["tier"] = (
        log.ranks[table.adapter],
        np.where(table.adapter % 5, "free", "paid"),
    )
    table["adapter"] = pd.Categorical.from_codes(table.adapter, log.names)
    table.to_csv(Path(folder, "day.csv"), index=False)


def timed(words: str, folder: str, environment: dict[str, str] | None = None) -> Timed:
    command = [sys.executable, "-m", "loratwin", *words.split(), "--json"]
    with tempfile.TemporaryFile() as answer:
        start_s = time.perf_counter()
        running = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=answer, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(running.pid, 0)
        wall_s = time.perf_counter() - start_s
        if status:
            sys.exit(f"loratwin {words} failed.")
        answer.seek(0)
        servers = len(json.load(answer)["gpus"])
    return Timed(usage.ru_utime + usage.ru_stime, wall_s, usage.ru_maxrss * 1024 / 1e6, servers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also time that commit's commands")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--hours", type=float, default=1.0)
    asked = parser.parse_args()
    then = environment_at(asked.against) if asked.against else None
    with tempfile.TemporaryDirectory() as folder:
        write_log(folder, 1000, 0.1)
        for environment in (None, then)[: 1 + bool(then)]:  # whatever compiles does so now
            timed(f"{PLAN} --out warm-up-{bool(environment)}", folder, environment)
        write_log(folder, asked.rows, asked.hours)
        print(f"\n{asked.rows:,} rows over {asked.hours:g} h")
        now = {words: timed(words, folder) for words in (PLAN, CHECK)}
        print("plan --slower 0%:", timed(f"{PLAN} --slower 0% --out bold", folder))
        for words, own in now.items():
            print(f"{words.split()[0]}: {own}", flush=True)
            if then:
                earlier = timed(EARLIER[words], folder, then)
                print(f"  {asked.against}: {earlier}; gain {earlier.cpu_s / own.cpu_s:.1f}")
        if (asked.rows, asked.hours) != (1_000_000, 1.0):
            return
        write_day(folder)
        for layout in ("--layout pool --schedule 1h", "--layout placement"):
            print(f"a day with tiers, {layout}:", timed(f"{DAY} {layout}", folder), flush=True)
        prices = " ".join(f"--gpu-type {gpu_type}=1" for gpu_type in GPU_TYPES)
        print("five GPU types:", timed(f"plan log.csv --model llama-3.1-8b {prices}", folder))
        for what, size in SMALLER.items():
            write_log(folder, *size)
            own = timed(PLAN, folder)
            print(f"a tenth of {what}: {own}; ratio {now[PLAN].cpu_s / own.cpu_s:.1f}")


if __name__ == "__main__":
    main()
