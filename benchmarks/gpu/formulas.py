"""Formulas for the measured times: sums of counted work, each count with a fitted cost."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.optimize import nnls
from shapes import MODELS, VALUE_BYTES, Step

from loratwin.core.profile.costs import step_terms
from loratwin.core.profile.step_time import SMALL_STEP_TOKENS, TILE_RANK, StepShape

Terms = Callable[[pd.Series], dict[str, float]]
# Tokens that one thread block covers, in vLLM's default kernel settings.
SHRINK_TOKENS, EXPAND_TOKENS = 32, 64


def kernel_terms(row: pd.Series) -> dict[str, float]:
    """The work of one decoder layer's LoRA kernels."""
    step, model = Step(*row[list(Step._fields)]), MODELS[row.model]
    rank_tiles = math.ceil(step.max_rank / TILE_RANK)
    splits = 64 if step.tokens < SMALL_STEP_TOKENS else 8
    shrink_blocks = expand_blocks = 0
    for projection in model.projections:
        slices = len(projection.outputs)
        columns = 64 if slices > 1 and row.vllm != "0.8.5" else 128
        shrink_blocks += slices * splits * rank_tiles
        expand_blocks += slices * math.ceil(max(projection.outputs) / columns)
    blocks = shrink_blocks * math.ceil(step.tokens / SHRINK_TOKENS)
    blocks += expand_blocks * math.ceil(step.tokens / EXPAND_TOKENS)
    counts = Counter(filter(None, step.token_ids)).values()
    busy_shrink = shrink_blocks * sum(math.ceil(n / SHRINK_TOKENS) for n in counts)
    busy_expand = expand_blocks * sum(math.ceil(n / EXPAND_TOKENS) for n in counts)
    values = sum(p.inputs + 2 * sum(p.outputs) for p in model.projections)
    return {
        "layer": 1,
        "layer with an adapter": step.adapters > 0,
        "1000 launched blocks": (step.slots + 1) * blocks / 1000,
        "1000 busy shrink blocks": busy_shrink / 1000,
        "1000 busy expand blocks": busy_expand / 1000,
        "MB of activations": sum(counts) * values * VALUE_BYTES / 1e6,
    }


def twin_terms(row: pd.Series) -> dict[str, float]:
    """The LoRA terms of the twin's step time."""
    shape = StepShape(row.slots, row.max_rank, row.tokens, 0, adapters=row.adapters)
    terms = step_terms(shape, graph_tokens=row.tokens).items()
    words = ("lora", "slot", "adapter")
    return {name.removesuffix("_ms"): n for name, n in terms if any(w in name for w in words)}


def load_terms(row: pd.Series) -> dict[str, float]:
    """The work of copying one adapter into a slot."""
    model = MODELS[row.model]
    tensors = 2 * model.layers * sum(len(p.outputs) for p in model.projections)
    return {
        "tensor": tensors,
        # A B matrix narrower than its slot is not contiguous there.
        "padded tensor": (row["rank"] < row.max_rank) * tensors / 2,
        "MB": model.adapter_bytes(row["rank"]) / 1e6,
    }


def count(terms: Terms, rows: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame([terms(row) for _, row in rows.iterrows()], rows.index, dtype=float)


def fit(counts: pd.DataFrame, times: pd.Series) -> pd.Series:
    """The non-negative costs with the least squared relative error."""
    costs, _ = nnls(counts.div(times, axis=0), np.ones(len(times)))
    return pd.Series(costs, counts.columns)
