"""Writes this folder's made-up day: 40 tenants with long prompts, of which every fourth pays."""

from pathlib import Path

import numpy as np
import pandas as pd

TENANTS, RATE_PER_S, MIDNIGHT_S = 40, 0.35, 1_797_897_600

draw, minutes = np.random.default_rng(3), np.arange(1440)
daily = 0.12 + np.exp(-0.5 * ((minutes / 60 - 14) / 3) ** 2)
counts = draw.poisson(60 * RATE_PER_S * daily / daily.mean())
second = np.sort(np.repeat(60.0 * minutes, counts) + draw.uniform(0, 60, counts.sum()))
shares = 1 / np.arange(2, TENANTS + 2)
tenant = draw.choice(TENANTS, len(second), p=shares / shares.sum())
pd.DataFrame(
    {
        "time": np.round(MIDNIGHT_S + second, 1),
        "adapter": [f"tenant-{number:02}" for number in tenant],
        "tier": np.where(tenant % 4, "free", "paid"),
        "rank": 16,
        "prompt_tokens": draw.integers(500, 3500, len(second)) // 100 * 200,
        "output_tokens": draw.integers(20, 200, len(second)) // 10 * 20,
    }
).to_csv(
    Path(__file__).with_name("day.csv.gz"), index=False, compression={"method": "gzip", "mtime": 0}
)
