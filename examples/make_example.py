"""Writes this folder's made-up log: 40 minutes of 120 adapters, with a rush in the middle."""

from pathlib import Path

import numpy as np
import pandas as pd

from loratwin import load_profile
from loratwin.paper.studies.logs import Mix

SPAN_S = 2400
TEAMS = ("support", "legal", "sales", "code", "search", "finance")

mix = Mix(120, rate_per_s=32, zipf=0.9, ranks=(8, 8, 16, 16, 32, 64), gap_cv=1.5)
log = mix.log(load_profile("h100-64gb-llama-3.1-8b"), SPAN_S)
names = np.array([f"{TEAMS[i % len(TEAMS)]}-{i // len(TEAMS):02}" for i in range(mix.adapters)])
arrival_s = log.requests.arrival_s
share_kept = 0.15 + 0.85 * np.exp(-(((arrival_s - 0.6 * SPAN_S) / 330) ** 2))
requests = log.requests.take(np.random.default_rng(0).random(len(arrival_s)) < share_kept)

folder = Path(__file__).parent
pd.DataFrame({"adapter": names, "rank": log.ranks}).to_csv(folder / "adapters.csv", index=False)
pd.DataFrame(
    {
        "time": np.round(1_790_000_000 + requests.arrival_s, 2),
        "adapter": names[requests.adapter],
        "prompt_tokens": requests.prompt_tokens,
        "output_tokens": requests.output_tokens,
    }
).to_csv(folder / "requests.csv.gz", index=False, compression={"method": "gzip", "mtime": 0})
