"""Made-up days of a platform with tenants in two tiers."""

from pathlib import Path

import numpy as np
import pandas as pd

PAID = "--tier paid:ttft-p99=1s,tpot=25ms"


def write_day(path, tenants=20, rate_per_s=0.6, seed=0, hours=(0, 24), peak_hour=14):
    """Every fourth tenant pays. The peak is nine times the night, and prompts are long."""
    draw, minutes = np.random.default_rng(seed), np.arange(60 * hours[0], 60 * hours[1])
    daily = 0.12 + np.exp(-0.5 * ((minutes / 60 - peak_hour) / 3) ** 2)
    counts = draw.poisson(60 * rate_per_s * daily / daily.mean())
    second = np.sort(np.repeat(60.0 * minutes, counts) + draw.uniform(0, 60, counts.sum()))
    shares = 1 / np.arange(2, tenants + 2)
    tenant = draw.choice(tenants, len(second), p=shares / shares.sum())
    columns = {
        "time": pd.Timestamp("2026-12-22") + pd.to_timedelta(second, unit="s").round("ms"),
        "adapter": [f"tenant-{number:02}" for number in tenant],
        "tier": np.where(tenant % 4, "free", "Paid"),
        "rank": 16,
        "prompt_tokens": draw.integers(500, 3500, len(second)),
        "output_tokens": draw.integers(20, 200, len(second)),
    }
    pd.DataFrame(columns).to_csv(path, index=False)
    return Path(path)
