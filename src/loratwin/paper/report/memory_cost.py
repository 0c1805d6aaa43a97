"""fig2: slots take memory from the KV cache, which shrinks the batch and the throughput."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from loratwin.core.profile import Profile, slot_rank
from loratwin.core.theme import GREY, new_figure, save_figure
from loratwin.core.twin import ServerConfig, simulate
from loratwin.core.workload import Replay
from loratwin.paper.report.curves import draw_series, from_zero, legend_above, point_keys, tidy
from loratwin.paper.report.inputs import FigureInputs, whole_steps

# The backlog fills the batch this many times, so that ramping up and down counts for little.
_FILLS = 12
_PANELS = {
    "kv_tokens": ("(a) KV cache", "Capacity (tokens)"),
    "mean_running": ("(b) Batch size", "Mean running requests"),
    "total_tok_s": ("(c) Throughput", "Throughput (tokens/s)"),
}


def draw_memory_cost(inputs: FigureInputs, path: str | Path) -> None:
    data = memory_cost_data(inputs)
    figure, panels = new_figure(1, 3, height_in=2.7)
    floor: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
    panels[0].axhline(inputs.profile.engine.max_model_len, **floor)
    for axes, (column, (title, label)) in zip(panels, _PANELS.items(), strict=True):
        draw_series(axes, data, "slots", column)
        from_zero(axes, "Slots (G)", label)
        axes.set_title(title)
    keys = [*panels[0].get_legend_handles_labels()[0], *point_keys(data)]
    legend_above(
        figure, [*keys, Line2D([], [], label="least cache that vLLM starts with", **floor)]
    )
    setting = (
        f"(b) and (c) drain a backlog of {_backlog_requests(inputs.profile):,} requests for one "
        "adapter, so the other slots lie unused; they cost memory, and time in every step."
    )
    save_figure(figure, data, path, f"{setting} {inputs.provenance(data)}")


def memory_cost_data(inputs: FigureInputs) -> pd.DataFrame:
    profile, capacity = inputs.profile, inputs.measured("capacity")
    top = inputs.all_slots[-1]
    simulated, measured = [], []
    for rank in sorted(set(map(slot_rank, inputs.all_ranks))):
        series, backlog = f"rank {rank}", _backlog(profile, rank, inputs.seed)
        most = max((slots for slots in range(1, top + 1) if profile.starts(slots, rank)), default=1)
        for slots in sorted({1, *whole_steps(most, 16)}):
            outcome = simulate(profile, backlog, ServerConfig(slots))
            starts = outcome.status != "no_memory"
            figures = {name: getattr(outcome, name) if starts else np.nan for name in _PANELS}
            simulated.append({"series": series, "slots": slots, **figures})
        same = capacity["starts"] & (capacity["max_rank"] == rank) & (capacity["slots"] <= top)
        measured.append(capacity[same].assign(series=series))
    return tidy(simulated, measured)


def _backlog_requests(profile: Profile) -> int:
    lengths, engine = profile.lengths, profile.engine
    held_tokens = lengths.prompt_tokens.mean() + lengths.output_tokens.mean() / 2
    batch = min(profile.memory.kv_tokens_without_slots / held_tokens, engine.max_sequences)
    return min(int(np.ceil(_FILLS * batch / 100)) * 100, engine.max_open_requests or 2**30)


def _backlog(profile: Profile, rank: int, seed: int) -> Replay:
    lengths, count = profile.lengths, _backlog_requests(profile)
    pairs = np.random.default_rng(seed).integers(len(lengths.prompt_tokens), size=count)
    zeros = np.zeros(count)
    return Replay(zeros, zeros, lengths.prompt_tokens[pairs], lengths.output_tokens[pairs], [rank])
