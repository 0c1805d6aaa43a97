"""What adapters cost a server: memory (fig2), compute (fig3) and loading (fig4)."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from loratwin.core.profile import Profile, StepShape, slot_rank
from loratwin.core.theme import GREY, new_figure
from loratwin.core.twin import ServerConfig, simulate
from loratwin.core.workload import Replay
from loratwin.paper.report.curves import (
    draw_points,
    draw_series,
    legend_above,
    panel_figure,
    point_keys,
    series_keys,
    tidy,
)
from loratwin.paper.report.inputs import FigureInputs, whole_steps

_DOTTED: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
# The backlog fills the batch this many times, so that ramping up and down counts for little.
_FILLS = 12
_MEMORY_PANELS = {
    "kv_tokens": ("(a) KV cache", "Capacity (tokens)"),
    "mean_running": ("(b) Batch size", "Mean running requests"),
    "total_tok_s": ("(c) Throughput", "Throughput (tokens/s)"),
}
_SETTING = ["slots", "max_rank", "decode_tokens"]
_NO_LORA = "no LoRA"
_COMPUTE_PANELS = {
    "output_tok_s": ("(a) Throughput", "Output (tokens/s)"),
    "step_ms": ("(b) Token latency", "Time per output token (ms)"),
}
# The paper's short, typical and long ShareGPT requests: prompt and output tokens.
REQUEST_TOKENS = ((23, 27), (250, 231), (423, 357))
_TIERS: dict[str, Any] = {"CPU memory": "-", "disk": "--"}
_LOAD = "load alone"
_LONG_AFTER_S = 86_400


def draw_memory_cost(inputs: FigureInputs, path: str | Path) -> None:
    """Slots take memory from the KV cache, which shrinks the batch and the throughput."""
    data = memory_cost_data(inputs)
    figure = panel_figure(data, "slots", "Slots (G)", _MEMORY_PANELS, 2.7)
    keys = series_keys(figure.axes[0]) + point_keys(data)
    label = "least cache that vLLM starts with"
    floor = figure.axes[0].axhline(inputs.profile.engine.max_model_len, label=label, **_DOTTED)
    legend_above(figure, [*keys, floor])
    setting = (
        f"(b) and (c) drain a backlog of {_backlog_requests(inputs.profile):,} requests for one "
        "adapter, so the other slots lie unused; they cost memory, and time in every step."
    )
    inputs.save(figure, data, path, setting)


def memory_cost_data(inputs: FigureInputs) -> pd.DataFrame:
    profile, capacity = inputs.profile, inputs.measured("capacity")
    top = inputs.all_slots[-1]
    simulated, measured = [], []
    for rank in sorted(set(map(slot_rank, inputs.all_ranks))):
        series, backlog = f"rank {rank}", _backlog(profile, rank, inputs.seed)
        for slots in _slots_that_start(profile, rank, top, 16) or [1]:
            outcome = simulate(profile, backlog, ServerConfig(slots))
            starts = outcome.status != "no_memory"
            figures = {
                name: getattr(outcome, name) if starts else np.nan for name in _MEMORY_PANELS
            }
            simulated.append({"series": series, "slots": slots, **figures})
        same = capacity["starts"] & (capacity["max_rank"] == rank) & (capacity["slots"] <= top)
        measured.append(capacity[same].assign(series=series))
    return tidy(simulated, measured)


def _slots_that_start(profile: Profile, rank: int, top: int, count: int) -> list[int]:
    """1, and `count` even steps to the most that start, if that is at most `top`."""
    most = max((slots for slots in range(1, top + 1) if profile.starts(slots, rank)), default=0)
    return sorted({1, *whole_steps(most, count)}) if most else []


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


def draw_compute_cost(inputs: FigureInputs, path: str | Path) -> None:
    """A decode step slows as its batch holds more different adapters."""
    data = compute_cost_data(inputs)
    plain, label = data["series"] == _NO_LORA, "Different adapters in the batch"
    figure = panel_figure(data[~plain], "adapters", label, _COMPUTE_PANELS, 3.0)
    for axes, column in zip(figure.axes, _COMPUTE_PANELS, strict=True):
        level = data.loc[plain, column].iloc[0]
        axes.axhline(level, label=_NO_LORA, **_DOTTED)
        axes.set_ylim(top=max(axes.get_ylim()[1], 1.05 * level))
    legend_above(figure, series_keys(figure.axes[0]) + point_keys(data))
    batch, context_tokens = data[["decode_tokens", "context_tokens"]].iloc[0]
    setting = (
        f"Decode steps of {batch:.0f} requests; on the lines each has {context_tokens / batch:.0f} "
        "tokens of context. Unless its slots are named, a line has one slot for each adapter, "
        "and ends early where vLLM no longer starts."
    )
    inputs.save(figure, data, path, setting)


def compute_cost_data(inputs: FigureInputs) -> pd.DataFrame:
    profile, points = inputs.profile, _measured_steps(inputs)
    if len(points):
        batch = round(points["decode_tokens"].max())
        context_tokens = points["context_tokens"].median()
    else:
        batch = min(inputs.adapters, profile.engine.max_sequences)
        context_tokens = batch * profile.lengths.prompt_tokens.mean()

    def row(series: str, slots: int, rank: int, adapters: int) -> dict[str, Any]:
        shape = StepShape(slots, rank, batch, 0, context_tokens, adapters)
        step_ms = profile.step_ms(shape)
        shown = {name: getattr(shape, name) for name in (*_SETTING, "context_tokens", "adapters")}
        return {"series": series, **shown, "step_ms": step_ms}

    rows = [row(_NO_LORA, 0, 0, 0)]
    for rank in sorted(set(map(slot_rank, inputs.all_ranks))):
        counts = _slots_that_start(profile, rank, batch, 32)
        rows += [row(f"rank {rank}", count, rank, count) for count in counts]
    if len(points):
        slots, rank = int(points["slots"].max()), int(points["max_rank"].max())
        series = f"rank {rank}, {slots} slots"
        counts = sorted({1, *whole_steps(min(slots, batch), 32)})
        rows += [row(series, slots, rank, count) for count in counts]
        points = points.assign(series=series)
    data = tidy(rows, [points])
    return data.assign(output_tok_s=1000 * data["decode_tokens"] / data["step_ms"])


def _measured_steps(inputs: FigureInputs) -> pd.DataFrame:
    """Pure decode steps, at the setting that was measured with the most numbers of adapters."""
    steps = inputs.measured("steps")
    steps = steps[(steps["slots"] > 0) & (steps["prefill_tokens"] == 0) & (steps["adapters"] > 0)]
    groups = [rows for _, rows in steps.groupby(_SETTING)]
    return max(groups, key=lambda rows: rows["adapters"].nunique(), default=steps)


def draw_loading_cost(inputs: FigureInputs, path: str | Path) -> None:
    """Loading an adapter, as a share of the latency of the request that waits for it."""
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
    keys += [*point_keys(data), *series_keys(shares[0])]
    legend_above(figure, keys)
    setting = (
        "One request on an idle server; the legend gives its prompt/output lengths. "
        "A load from disk passes through CPU memory, and includes that step."
    )
    inputs.save(figure, data, path, setting)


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
