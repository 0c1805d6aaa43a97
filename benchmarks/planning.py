"""Time `loratwin plan` and `check` on a made-up log of 1,000 adapters, from start to report.

Usage: planning.py [ROWS [HOURS]]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from loratwin.core.profile import load_profile
from loratwin.core.twin import compile_now
from loratwin.paper.studies.logs import Mix

PROFILE = "h100-64gb-llama-3.1-8b"
GPU_TYPES = ("l40s", "a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200-sxm")
MOST_ROWS_FOR_TYPES = 1_000_000


def write_log(path: Path, rows: int, hours: float) -> None:
    mix = Mix(1000, rows / (3600 * hours), zipf=1.0, ranks=(8, 8, 16, 32), gap_cv=1.5)
    log = mix.log(load_profile(PROFILE), 3600 * hours)
    table = pd.DataFrame(log.requests._asdict()).rename(columns={"arrival_s": "time"})
    table["rank"] = log.ranks[table.adapter]
    table["adapter"] = pd.Categorical.from_codes(table.adapter, log.names)
    table["time"] = np.round(table.time + 1.8e9, 3)
    table.to_csv(path, index=False)


def timed(label: str, words: str, folder: str) -> None:
    command = [sys.executable, "-m", "loratwin", *words.split(), "--json"]
    with tempfile.TemporaryFile() as answer:
        start_s = time.perf_counter()
        running = subprocess.Popen(command, cwd=folder, stdout=answer, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(running.pid, 0)
        wall_s = time.perf_counter() - start_s
        if status:
            sys.exit(f"{label} failed.")
        answer.seek(0)
        servers = len(json.load(answer)["gpus"])
    print(
        f"{label}: {servers} servers in {wall_s:.1f} s "
        f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {usage.ru_maxrss / 1024:,.0f} MiB"
    )


def main(rows: int = 1_000_000, hours: float = 1.0) -> None:
    compile_now()
    print(f"{rows:,.0f} rows over {hours:g} h")
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder, "log.csv"), int(rows), hours)
        timed("plan", f"plan log.csv --profile {PROFILE}", folder)
        timed("check --plan", "check log.csv --plan plan", folder)
        if rows <= MOST_ROWS_FOR_TYPES:
            prices = " ".join(f"--gpu-type {gpu_type}=1" for gpu_type in GPU_TYPES)
            timed("plan, five GPU types", f"plan log.csv --model llama-3.1-8b {prices}", folder)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
