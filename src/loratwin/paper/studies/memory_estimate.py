"""The error of `loratwin memory` without a profile, on the published server starts."""

import pandas as pd

from loratwin.core.estimate.budget import memory_figures
from loratwin.core.estimate.constants import shipped_constants
from loratwin.core.estimate.gpus import gpu_with_memory
from loratwin.core.estimate.model_files import ModelFiles
from loratwin.core.estimate.profile import profile_of
from loratwin.core.estimate.server import Options, Server
from loratwin.core.profile import Profile
from loratwin.core.profile.shapes import config_of
from loratwin.core.theme import GREY, PALETTE, new_figure
from loratwin.paper.report.provenance import measured
from loratwin.paper.studies.study import Context, Finding, short_name


def run(context: Context) -> Finding:
    rows = []
    for profile, measurements in context.measured():
        engine, name = profile.engine, short_name(profile)
        for label, sequences in (("as run", engine.max_sequences), ("left out", None)):
            estimated = estimated_for_memory(profile, sequences)
            for real in measurements.capacity.itertuples():
                figures = memory_figures(estimated, real.slots, real.max_rank)
                rows.append(
                    {"model": name, "max_num_seqs": label, "slots": real.slots}
                    | {"max_rank": real.max_rank, "estimated_kv_tokens": figures["kv_tokens"]}
                    | {"error_pct": 100 * (figures["kv_tokens"] / real.kv_tokens - 1)}
                    | {"is_right": figures["starts"] == real.starts}
                )
    data = pd.DataFrame(rows)
    table = (
        data.assign(error_pct=data.error_pct.abs())
        .groupby(["max_num_seqs", "model"], as_index=False)
        .agg(
            mean_error_pct=("error_pct", "mean"),
            max_error_pct=("error_pct", "max"),
            right_verdicts=("is_right", "sum"),
            starts=("is_right", "size"),
        )
    )
    figure, axes = new_figure(1, 2, 2.8, sharey=True)
    for axis, (label, part) in zip(axes, data.groupby("max_num_seqs"), strict=True):
        for (name, starts), colour in zip(part.groupby("model"), PALETTE, strict=False):
            axis.plot(
                starts.slots * starts.max_rank, starts.error_pct, ".", color=colour, label=name
            )
        axis.axhline(0, color=GREY, linewidth=0.8)
        axis.set(title=f"--max-num-seqs {label}", xlabel="Slots × rank")
    axes[0].set_ylabel("Error in KV tokens (%)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    provenance = (
        "Estimated from the model's shape. Its constants come from other starts on the same GPU. "
        f"{measured(context.llama, 'Capacities measured')}"
    )
    names = "--max-num-seqs", "Model", "Mean error (%)", "Worst (%)", "Right verdicts", "Starts"
    headings = dict(zip(table, names, strict=True))
    return Finding(figure, data, table, provenance, headings)


def estimated_for_memory(profile: Profile, sequences: int | None) -> Profile:
    """What `loratwin memory --gpu-memory` makes of one of the paper's two set-ups."""
    config = config_of(profile.model, "llama" if short_name(profile) == "Llama" else "qwen2")
    options = Options(
        vllm_version=profile.engine.vllm_version,
        max_num_seqs=sequences,
        max_model_len=profile.engine.max_model_len,
    )
    gpu = gpu_with_memory(profile.device_memory_gib)
    return profile_of(
        Server(gpu, ModelFiles(profile.model.name, config), options), shipped_constants()
    )
