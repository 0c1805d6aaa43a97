"""fig4: loading an adapter, as a share of the latency of the request that waits for it."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from loratwin.core.profile import Profile
from loratwin.core.theme import GREY, new_figure, save_figure
from loratwin.core.twin import ServerConfig, simulate
from loratwin.core.workload import Replay
from loratwin.paper.report.curves import draw_points, draw_series, legend_above, point_keys, tidy
from loratwin.paper.report.inputs import FigureInputs

# The paper's short, typical and long ShareGPT requests: prompt and output tokens.
REQUEST_TOKENS = ((23, 27), (250, 231), (423, 357))
_TIERS: dict[str, Any] = {"CPU memory": "-", "disk": "--"}
_LOAD = "load alone"
_LONG_AFTER_S = 86_400


def draw_loading_cost(inputs: FigureInputs, path: str | Path) -> None:
    data = loading_cost_data(inputs)
    figure, (times, *shares) = new_figure(1, 3, height_in=2.7)
    keys = []
    for axes, letter, (tier, linestyle) in zip(shares, "bc", _TIERS.items(), strict=True):
        rows = data[data["tier"] == tier]
        loads = rows[rows["series"] == _LOAD]
        line = loads[loads["source"] == "simulated"]
        times.plot(line["rank"], line["load_ms"], color=GREY, linestyle=linestyle)
        draw_points(times, loads, "rank", "load_ms", GREY)
        keys.append(Line2D([], [], color=GREY, linestyle=linestyle, label=f"from {tier}"))
        draw_series(axes, rows[rows["series"] != _LOAD], "rank", "share_pct")
        axes.set(title=f"({letter}) From {tier}", ylabel="Share of latency (%)")
    times.set(title="(a) Time to load", ylabel="Load time (ms)")
    for axes in (times, *shares):
        axes.set(xlabel="Rank", xticks=inputs.all_ranks)
        axes.set_ylim(bottom=0)
    keys += [*point_keys(data), *shares[0].get_legend_handles_labels()[0]]
    legend_above(figure, keys)
    setting = (
        "One request on an idle server; the legend gives its prompt/output lengths. "
        "A load from disk passes through CPU memory, and includes that step."
    )
    save_figure(figure, data, path, f"{setting} {inputs.provenance(data)}")


def loading_cost_data(inputs: FigureInputs) -> pd.DataFrame:
    profile, costs = inputs.profile, inputs.profile.load
    rows: list[dict[str, Any]] = []
    for rank in inputs.all_ranks:
        warm_ms = {_LOAD: np.nan} | {
            f"{prompt}/{output} tokens": _warm_latency_ms(profile, rank, prompt, output)
            for prompt, output in REQUEST_TOKENS
            if prompt + output <= profile.engine.max_model_len
        }
        for tier, load_ms in _by_tier(costs.from_cpu_ms(rank), costs.from_disk_ms(rank)).items():
            rows += [
                {"series": series, "tier": tier, "rank": rank, "load_ms": load_ms}
                | {"share_pct": 100 * load_ms / (load_ms + latency_ms)}
                for series, latency_ms in warm_ms.items()
            ]
    loads = inputs.measured("loads")
    tiers = _by_tier(loads["from_cpu_ms"], loads["from_disk_ms"]).items()
    return tidy(rows, [loads.assign(series=_LOAD, tier=tier, load_ms=ms) for tier, ms in tiers])


def _by_tier(from_cpu_ms: Any, from_disk_ms: Any) -> dict[str, Any]:
    return dict(zip(_TIERS, (from_cpu_ms, from_cpu_ms + from_disk_ms), strict=True))


def _warm_latency_ms(profile: Profile, rank: int, prompt_tokens: int, output_tokens: int) -> float:
    """The second of two like requests finds its adapter in the slot."""
    twice = Replay([0, _LONG_AFTER_S], [0, 0], [prompt_tokens] * 2, [output_tokens] * 2, [rank])
    outcome = simulate(profile, twice, ServerConfig(slots=1))
    return float(outcome.requests["e2e_ms"][-1]) if outcome.finished else np.nan
