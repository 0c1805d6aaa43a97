"""Labels from a formula with seeded noise, on a server whose memory binds at rank 32."""

import numpy as np
import pandas as pd
from hypothesis import strategies as st

from loratwin.core.profile import MemoryModel, load_profile
from loratwin.core.workload import Scenario
from loratwin.paper.general.formula import Features
from loratwin.paper.learn.model import Cells
from loratwin.paper.sweep import scenario_grid

GRID = Cells(adapters=(8, 16, 32, 64, 128, 256), slots=(4, 16, 64, 128))
RATES_PER_S = (9.0, 4.0, 1.0, 0.4, 0.1, 0.05, 0.02)
_SHIPPED = load_profile("h100-64gb-llama-3.1-8b")
# Starts while slots × rank ≤ 1024.
_MEMORY = MemoryModel(
    kv_tokens_without_slots=_SHIPPED.engine.max_model_len + 1024 * 16,
    kv_tokens_per_slot=0,
    kv_tokens_per_slot_rank=16,
)
PROFILE = _SHIPPED.model_copy(update={"name": "made-up", "memory": _MEMORY})

rates = st.floats(-3, 1.5).map(lambda power: 10**power)
scenarios = st.builds(
    Scenario,
    st.lists(rates, min_size=1, max_size=4).map(tuple),
    st.lists(st.integers(1, 256), min_size=1, max_size=4).map(tuple),
)


def made_up_labels(rates_per_s=RATES_PER_S, ranks=(8, 32), noise=0.1, seed=0):
    random = np.random.default_rng(seed)
    rows = []
    for scenario in scenario_grid(rates_per_s, ranks):
        rate_per_s = np.mean(scenario.rates_per_s)
        capacity_per_s = (32 - scenario.ranks[-1] / 8) * random.lognormal(0, noise)
        adapters = max((n for n in GRID.adapters if n * rate_per_s <= capacity_per_s), default=0)
        row = {"rates": scenario.rates_text, "ranks": scenario.ranks_text, "feasible": adapters > 0}
        if adapters:
            starting = (g for g in GRID.slots if PROFILE.starts(g, scenario.ranks[-1]))
            row["adapters"] = adapters
            row["slots"] = max(g for g in starting if g <= adapters)
            row["total_tok_s"] = 400 * adapters * rate_per_s
        rows.append(row)
    columns = ["rates", "ranks", "feasible", "adapters", "slots", "total_tok_s"]
    return pd.DataFrame(rows, columns=columns)


def made_up_general_labels(cases, seed):
    """The formula is right for steady traffic, and promises twice too much for bursts."""
    generator = np.random.default_rng(seed)
    labels = pd.DataFrame(generator.random((cases, len(Features._fields))), None, Features._fields)
    share = np.where(labels.gap_cv > 0.5, 0.5, 1) * generator.lognormal(0, 0.02, cases)
    return labels.assign(
        case=range(cases), model=labels.index % 7, formula_adapters=200, adapters=200 * share // 1
    )
