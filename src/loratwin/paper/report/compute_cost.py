"""fig3: a decode step slows as its batch holds more different adapters."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.lines import Line2D

from loratwin.core.profile import StepShape, slot_rank
from loratwin.core.theme import GREY, new_figure, save_figure
from loratwin.paper.report.curves import draw_series, from_zero, legend_above, point_keys, tidy
from loratwin.paper.report.inputs import FigureInputs, whole_steps

_SETTING = ["slots", "max_rank", "decode_tokens"]
_NO_LORA = "no LoRA"
_PANELS = {
    "output_tok_s": ("(a) Throughput", "Output (tokens/s)"),
    "step_ms": ("(b) Token latency", "Time per output token (ms)"),
}


def draw_compute_cost(inputs: FigureInputs, path: str | Path) -> None:
    data = compute_cost_data(inputs)
    plain = data["series"] == _NO_LORA
    style: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
    figure, panels = new_figure(1, 2, height_in=3.0)
    for axes, (column, (title, label)) in zip(panels, _PANELS.items(), strict=True):
        draw_series(axes, data[~plain], "adapters", column)
        axes.axhline(data.loc[plain, column].iloc[0], **style)
        from_zero(axes, "Different adapters in the batch", label)
        axes.set_title(title)
    keys = [*panels[0].get_legend_handles_labels()[0], Line2D([], [], label=_NO_LORA, **style)]
    legend_above(figure, keys + point_keys(data))
    batch, context_tokens = data[["decode_tokens", "context_tokens"]].iloc[0]
    setting = (
        f"Decode steps of {batch:.0f} requests; on the lines each has {context_tokens / batch:.0f} "
        "tokens of context. Unless its slots are named, a line has one slot for each adapter, "
        "and ends early where vLLM no longer starts."
    )
    save_figure(figure, data, path, f"{setting} {inputs.provenance(data)}")


def compute_cost_data(inputs: FigureInputs) -> pd.DataFrame:
    profile, points = inputs.profile, _measured_steps(inputs)
    if len(points):
        batch, context_tokens = (
            round(points["decode_tokens"].max()),
            points["context_tokens"].median(),
        )
    else:
        batch = min(inputs.adapters, profile.engine.max_sequences)
        context_tokens = batch * profile.request_lengths.mean_prompt_tokens

    def row(series: str, slots: int, rank: int, adapters: int) -> dict[str, Any]:
        shape = StepShape(slots, rank, batch, 0, context_tokens, adapters)
        step_ms = profile.step_ms(shape)
        shown = {name: getattr(shape, name) for name in (*_SETTING, "context_tokens", "adapters")}
        return {"series": series, **shown, "step_ms": step_ms}

    rows = [row(_NO_LORA, 0, 0, 0)]
    for rank in sorted(set(map(slot_rank, inputs.all_ranks))):
        most = max(
            (slots for slots in range(1, batch + 1) if profile.starts(slots, rank)), default=0
        )
        counts = sorted({1, *whole_steps(most, 32)}) if most else []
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
