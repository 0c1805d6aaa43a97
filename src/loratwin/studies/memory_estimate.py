"""The error of `loratwin memory` without a profile, on the published server starts."""

import pandas as pd

from loratwin.profile.budget import Budget, estimate_from_config
from loratwin.profile.shapes import ModelShape
from loratwin.report.provenance import measured
from loratwin.studies.frame import Context, Finding, short_name
from loratwin.theme import GREY, PALETTE, new_figure


def run(context: Context) -> Finding:
    rows = []
    for profile, measurements in context.require_measured():
        engine, name = profile.engine, short_name(profile)
        config = _config_of(profile.model, "llama" if name == "Llama" else "qwen2")
        arguments = (config, name, profile.device_memory_gib * 2**30, engine.vllm_version)
        for label, sequences in (("as run", engine.max_sequences), ("left out", None)):
            estimate = estimate_from_config(*arguments, sequences=sequences)
            budget = Budget(
                estimate.memory_model(), estimate.kv_bytes_per_token, engine.max_model_len
            )
            for real in measurements.capacity.itertuples():
                figures = budget.figures(real.slots, real.max_rank)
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
    headings = dict(
        zip(
            table,
            ("--max-num-seqs", "Model", "Mean error (%)", "Worst (%)", "Right verdicts", "Starts"),
            strict=True,
        )
    )
    return Finding(figure, data, table, provenance, headings)


def _config_of(shape: ModelShape, family: str) -> dict:
    return {
        "model_type": family,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocab_size,
    }
