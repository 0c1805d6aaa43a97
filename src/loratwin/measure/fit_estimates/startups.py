"""The memory estimate against server starts from public logs."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.estimate.budget import memory_figures
from loratwin.core.estimate.constants import Constants
from loratwin.core.estimate.gpus import gpu_with_memory, known_gpus
from loratwin.core.estimate.model_files import find_model
from loratwin.core.estimate.profile import profile_of
from loratwin.core.estimate.server import Options, Server
from loratwin.measure.fit_estimates.sites import noted_options, read_rows, truth, whole

CLOSE_GIB = 0.5
# Starts that failed for a cause that no sizing of the KV cache can see.
_OTHER_CAUSES = "CUDA OOM after sizing|another process"
# For a log that names no version, but whose note says that it is of the old engine.
_LAST_V0 = "0.7.3"
_CLOSE_SHARE = 0.05


def score_startups(folder: Path, constants: Constants, table: str = "startups.csv") -> pd.DataFrame:
    """A row for each start. One that is not `is_covered` has a model or flag that is refused."""
    return pd.DataFrame(_scored(row, folder, constants) for row in read_rows(folder, table))


def startup_summary(scores: pd.DataFrame) -> dict[str, int]:
    covered = scores[scores.is_covered]
    error_gib = covered.error_gib.dropna().abs()
    judged = covered[covered.started.notna() & ~covered.has_other_cause.astype(bool)]
    is_confident = ~judged.is_marginal.astype(bool)
    return {
        "starts": len(scores),
        "covered": len(covered),
        "with_kv_size": len(error_gib),
        "close": int((error_gib <= CLOSE_GIB).sum()),
        "verdicts": len(judged),
        "marginal": int((~is_confident).sum()),
        "confident_but_wrong": int((is_confident & (judged.starts != judged.started)).sum()),
    }


def close_family_starts(folder: Path, constants: Constants) -> tuple[int, int]:
    """Of the starts of hybrids and of speculation that state their GPU, version and KV cache."""
    shares = score_startups(folder, constants, "family_startups.csv").error_share.dropna()
    return int((shares.abs() <= _CLOSE_SHARE).sum()), len(shares)


def memory_error(folder: Path, constants: Constants) -> str:
    counts = startup_summary(score_startups(folder, constants))
    close, stated = close_family_starts(folder, constants)
    return (
        f"The KV cache is within {CLOSE_GIB} GiB in {counts['close']} of {counts['with_kv_size']} "
        "real starts, from whose logs the working memory was read, and within "
        f"{_CLOSE_SHARE:.0%} in {close} of {stated} starts for hybrids and speculation."
    )


def _scored(row: Any, folder: Path, constants: Constants) -> dict[str, Any]:
    note = str(row.note)
    try:
        if "--pipeline-parallel" in note:
            raise InputError("Pipeline parallelism is not covered.")
        if not (row.gpu_memory_gib and (row.vllm_version or "tokens are rounded" not in note)):
            raise InputError("The GPU or the version is not stated.")
        server = _server(row, folder)
    except InputError:
        return {"model": row.model, "is_covered": False}
    slots, rank = int(row.max_loras or 0), int(row.max_lora_rank or 8)
    figures = memory_figures(profile_of(server, constants), slots, rank, refusal=server.refusal)
    logged_gib = row.logged_kv_gib
    if logged_gib is None and row.logged_kv_tokens and figures["kv_tokens"]:
        logged_gib = row.logged_kv_tokens * figures["kv_gib"] / figures["kv_tokens"]
    return {
        "model": row.model,
        "is_covered": True,
        "vllm_version": row.vllm_version,
        "error_gib": figures["kv_gib"] - (logged_gib or np.nan),
        "error_share": figures["kv_gib"] / (logged_gib or np.nan) - 1,
        "started": None if row.starts is None else row.starts == "yes",
        "has_other_cause": bool(re.search(_OTHER_CAUSES, note)),
        "starts": figures["starts"],
        "is_marginal": figures["is_marginal"],
    }


def _server(row: Any, folder: Path) -> Server:
    """As `loratwin memory --gpu-memory` would be asked, with --gpu-type too for an A100."""
    a100 = known_gpus()["a100-sxm-80gb"] if "A100" in str(row.gpu_name) else None
    dtype = re.search(r"--dtype (\w+)", str(row.note))
    options = Options(
        tensor_parallel=int(row.tensor_parallel),
        quantization=row.quantization,
        kv_dtype=row.kv_dtype,
        vllm_version=row.vllm_version or (_LAST_V0 if "V0" in str(row.note) else "0.8.5"),
        max_num_seqs=whole(row.max_num_seqs),
        max_num_batched_tokens=whole(row.max_num_batched_tokens),
        max_model_len=whole(row.max_model_len),
        gpu_memory_utilization=row.gpu_memory_utilization,
        enforce_eager=bool(truth(row.enforce_eager)),
        dtype=dtype[1] if dtype else None,
        **noted_options(folder, row.model, str(row.note)),
    )
    files = find_model(folder / "models" / f"{row.model}.json")
    return Server(gpu_with_memory(row.gpu_memory_gib, a100), files, options)
