"""The figure of `docs/lora-kernels.md`: measured LoRA times by slots, adapters, rank and size."""

import shutil
import tempfile
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from shapes import MODELS

from loratwin.core.theme import POINTS, new_figure, save_figure

STEP_LABEL = "LoRA kernels in a step (ms)"


def draw(
    kernels: pd.DataFrame, loads: pd.DataFrame, machines: pd.DataFrame, model: str, path: Path
) -> None:
    gpu, vllm = kernels.gpu.iloc[0], kernels.vllm.iloc[0]
    chosen = f"gpu == {gpu!r} and vllm == {vllm!r} and model == {model!r}"
    steps = kernels.query(
        f"{chosen} and sample == 'grid' and layout == 'interleaved' and specialize == 0"
    ).query("tokens in (64, 512, 2048)")
    steps = steps.assign(
        ms=steps.layer_us * MODELS[model].layers / 1000, series=steps.tokens.map("{} tokens".format)
    )
    figure, axes = new_figure(2, 2, height_in=5.2)
    panels = (
        ("slots", "max_rank == 32 and adapters == 1", "Slots", "One adapter, rank 32"),
        (
            "adapters",
            "max_rank == 32 and slots == 128 and adapters > 0",
            "Adapters in the batch",
            "128 slots, rank 32",
        ),
        ("max_rank", "slots == 16 and adapters == 16", "Slots' rank", "16 slots, 16 adapters"),
    )
    for panel, (column, where, label, title) in zip(axes, panels, strict=False):
        _plot(panel, steps.query(where), column)
        panel.set(xlabel=label, ylabel=STEP_LABEL, title=title)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)

    copies = loads.query(chosen)
    for is_padded, rows in copies.groupby(copies["rank"] < copies.max_rank):
        style = POINTS | {"marker": "^" if is_padded else "s", "markersize": 5}
        label = "Rank below the slot's" if is_padded else "Rank of the slot"
        axes[3].plot(rows.size_mib, rows.total_ms, **style, color=f"C{3 + is_padded}", label=label)
    axes[3].set(xlabel="Adapter (MiB)", ylabel="Load (ms)", title="Pinned memory to a slot")
    axes[3].set_ylim(0, 1.1 * copies.total_ms.max())
    axes[3].legend(loc="lower right")

    machine = machines[machines.gpu == gpu].iloc[0]
    note = (
        f"Measured on one {machine.device}: the LoRA code of vLLM {vllm} alone, without a server, "
        f"on torch {machine.torch} and Triton {machine.triton}. Shapes of {model} in bfloat16. "
        f"A step is the time of one decoder layer × {MODELS[model].layers} layers."
    )
    with tempfile.TemporaryDirectory() as scratch:
        save_figure(figure, steps, Path(scratch) / "figure", note)
        shutil.copyfile(Path(scratch) / "figure.png", path)


def _plot(panel: Axes, steps: pd.DataFrame, column: str) -> None:
    for _, rows in steps.groupby("tokens"):
        panel.plot(rows[column], rows.ms, **POINTS | {"markersize": 5}, label=rows.series.iloc[0])
    panel.set_ylim(0, 1.1 * steps.ms.max())
