"""The estimate's errors on the public runs, with the fitted and the test rows apart."""

import numpy as np
import pandas as pd

from loratwin.estimate.constants import Constants, GroupError
from loratwin.fitting.public_runs import TEST, Figures, PublicRun
from loratwin.progress import progress

# A run of the RTX 4090's study meets its target if its p95 TTFT is under this.
VERDICT_P95_TTFT_MS = 500
ERRORS = {
    "tpot_ms": "tpot_pct",
    "ttft_ms": "ttft_pct",
    "output_tok_s": "throughput_pct",
    "p95_ttft_ms": "p95_ttft_pct",
}


def score_runs(runs: list[PublicRun], constants: Constants) -> pd.DataFrame:
    rows = []
    for run in progress(runs, "Simulating the public runs", len(runs)):
        simulated = run.simulate(constants)
        rows.append(
            {
                "source": run.source,
                "split": run.split,
                "gpu_type": run.server.gpu.name,
                "has_experts": run.server.model.has_experts,
                "has_lora": run.config.slots > 0,
                "caveat": run.caveat,
                **{f"measured_{name}": value for name, value in run.measured._asdict().items()},
                **dict(zip(Figures._fields, simulated, strict=True)),
            }
        )
    scores = pd.DataFrame(rows)
    for figure, error in ERRORS.items():
        scores[error] = 100 * (scores[figure] / scores[f"measured_{figure}"] - 1).abs()
    verdicts = scores[["p95_ttft_ms", "measured_p95_ttft_ms"]] <= VERDICT_P95_TTFT_MS
    is_right = verdicts.p95_ttft_ms == verdicts.measured_p95_ttft_ms
    return scores.assign(is_right=is_right.astype(float).mask(scores.measured_p95_ttft_ms.isna()))


def error_table(scores: pd.DataFrame) -> pd.DataFrame:
    """Mean absolute errors by source. AccelMark has too many GPUs for a row each."""
    shown = scores.assign(
        gpu_type=scores.gpu_type.mask(scores.source == "accelmark", "several"),
        models=np.where(scores.has_experts, "experts", "dense"),
    )
    groups = shown.groupby(["split", "source", "gpu_type", "models", "caveat"])
    table = (
        groups[list(ERRORS.values())]
        .mean()
        .assign(runs=groups.size(), right_verdicts=groups.is_right.sum(min_count=1))
    )
    return table.reset_index().sort_values("split", ascending=False, kind="stable")


def group_errors(scores: pd.DataFrame) -> tuple[GroupError, ...]:
    """For the statement in an estimated profile, from the runs that have no caveat."""
    keys = ["gpu_type", "has_experts", "has_lora", "is_test"]
    groups = scores.assign(is_test=scores.split == TEST).query("caveat == ''").groupby(keys)
    table = groups[list(ERRORS.values())].mean().round(1).assign(runs=groups.size()).reset_index()
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    return tuple(map(GroupError.model_validate, rows))
