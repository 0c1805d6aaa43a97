"""`table_estimates` and its figure: estimated profiles against others' real runs."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from loratwin.estimate.constants import Constants
from loratwin.fitting.public_runs import FIT, TEST, read_public_runs
from loratwin.fitting.scores import VERDICT_P95_TTFT_MS, error_table, score_runs
from loratwin.fitting.startups import CLOSE_GIB, score_startups, startup_summary
from loratwin.report.tables import save_table
from loratwin.theme import GREY, PALETTE, new_figure, save_figure

_SOURCES = {
    "inferencex": "InferenceX",
    "gpustack": "GPUStack",
    "llmservingsim": "LLMServingSim",
    "rtx4090-lora": "RTX 4090 LoRA study",
    "a10-lora": "A10 LoRA study",
    "blis-training": "BLIS",
    "accelmark": "AccelMark",
    "nvidia": "NVIDIA",
}
_HEADINGS = {
    "split": "Rows",
    "source": "Source",
    "gpu_type": "GPU",
    "models": "Models",
    "caveat": "Caveat",
    "runs": "Runs",
    "tpot_pct": "TPOT (%)",
    "ttft_pct": "TTFT (%)",
    "throughput_pct": "Throughput (%)",
    "p95_ttft_pct": "p95 TTFT (%)",
    "right_verdicts": "Right verdicts",
}
_PANELS = {"tpot_ms": "TPOT (ms)", "ttft_ms": "TTFT (ms)", "output_tok_s": "output (tokens/s)"}
_SPLITS = {TEST: "Test runs", FIT: "Runs fitted on"}


def write_estimates(
    runs_folder: Path, constants: Constants, table_path: Path, figure_path: Path
) -> None:
    scores = score_runs(read_public_runs(runs_folder), constants)
    starts = startup_summary(score_startups(runs_folder, constants))
    table = error_table(scores).replace({"source": _SOURCES})
    basis = "Simulated on estimated profiles, against runs that their sources measured."
    caption = (
        f"Mean absolute errors. {basis} Test rows were never fitted on. A verdict is whether p95 "
        f"TTFT is under {VERDICT_P95_TTFT_MS} ms. Memory: {starts['covered']} of "
        f"{starts['starts']} logged starts are covered. The KV cache is within {CLOSE_GIB} GiB in "
        f"{starts['close']} of {starts['with_kv_size']}. Of {starts['verdicts']} verdicts on "
        f"starting, {starts['marginal']} are marginal and {starts['confident_but_wrong']} are "
        "confident but wrong. The constants for memory were read off those same logs."
    )
    save_table(table, table_path, caption, _HEADINGS)
    sources = ", ".join(_SOURCES[name] for name in _SOURCES if name in set(scores.source))
    note = f"{basis} Hollow points have a caveat, which table_estimates names. Sources: {sources}."
    # The figure's data is the summary, since the runs' own figures belong to their sources.
    save_figure(_figure(scores), table, figure_path, note)


def _figure(scores: pd.DataFrame) -> Figure:
    figure, axes = new_figure(2, 3, 5.4)
    colours = dict(zip(_SOURCES, (*PALETTE, GREY), strict=True))
    panels = [(split, name) for split in _SPLITS for name in _PANELS]
    for axis, (split, name) in zip(axes, panels, strict=True):
        part = scores[scores.split == split].dropna(subset=f"measured_{name}")
        for (source, is_sound), runs in part.groupby(["source", part.caveat == ""]):
            colour = colours[str(source)]
            fill = colour if is_sound else "none"
            axis.scatter(
                runs[f"measured_{name}"],
                runs[name],
                9,
                facecolors=fill,
                edgecolors=colour,
                linewidths=0.5,
            )
        both = part[[f"measured_{name}", name]].to_numpy()
        ends = (both.min(initial=1e9) / 1.5, both.max(initial=1) * 1.5)
        axis.plot(ends, ends, color=GREY, linewidth=0.6, zorder=0)
        axis.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=_SPLITS[split])
        axis.set(xlabel=f"Measured {_PANELS[name]}", ylabel=f"Simulated {_PANELS[name]}")
    dots = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours.values()]
    figure.legend(dots, _SOURCES.values(), loc="outside upper center", ncols=4)
    return figure
