"""The twin's latencies against the real CPU server, each error beside that run's noise.

It profiles the server, plans six adapters, and replays the same requests several times.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.real_plan import RealPlan

FIGURES = ("mean_tpot_ms", "p50_ttft_ms", "p99_ttft_ms")
REPEATS = 3


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        real = RealPlan(Path(folder))
        for slots in (real.plan["gpus"][0]["max_loras"], 1):
            with real.served(slots) as url:
                found = [real.replayed(url, slots, "40s") for _ in range(REPEATS)]
            for name in FIGURES:
                measured = pd.Series([each["measured"][name] for each in found])
                simulated, middle = found[0]["predicted"][name], measured.median()
                noise = (measured.max() - measured.min()) / middle
                rows.append((slots, name, simulated, middle, simulated / middle - 1, noise))
    table = pd.DataFrame(
        rows, columns=["slots", "figure", "simulated", "measured", "error", "noise"]
    )
    print(f"Measured is the median of {REPEATS} replays, and noise is their range.")
    shares = {"error": "{:+.0%}".format, "noise": "{:.0%}".format}
    print(table.round(3).to_string(index=False, formatters=shares, float_format="{:,.1f}".format))


if __name__ == "__main__":
    main()
