"""Telling steps apart under async scheduling.

The engine does the next step's host work before it collects this step's result. If the next step
is a new batch, that work is long (launching a prefill, loading an adapter) and waits for the GPU,
so the log bills it to this step. Only sums from one unchanged batch to the next are exact.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# Around a prefill, a batch changes for a few steps. Over more, it has drifted too far from the
# steps at either end for those to price its decodes.
_MOST_DECODES_BETWEEN = 5
_LEAST_CHUNK_SHARE = 0.75
_WORK = ["decode_tokens", "prefill_tokens", "context_tokens", "prefill_pairs"]


def separate_async_steps(steps: pd.DataFrame, max_batched_tokens: int) -> pd.DataFrame:
    """The steps whose own time can be known, with that time as `step_ms`.

    A decode step between two like it is right as logged. A lone prefill between two such steps
    gets what is left of the time between them, once the other steps there are priced as they are.
    A prompt in chunks fills every step but its last, and each of those steps becomes their mean.
    """
    is_decode = (steps.prefill_tokens == 0) & (steps.entering == 0) & (steps.after_idle == 0)
    repeats = is_decode & is_decode.shift(fill_value=False) & (steps.decode_tokens.diff() == 0)
    steady = np.flatnonzero(repeats & repeats.shift(-1, fill_value=False))
    logged_ms, own_ms = steps.step_ms.to_numpy(), np.full(len(steps), np.nan)
    own_ms[steady] = logged_ms[steady]
    others = np.flatnonzero(~is_decode)
    is_full = (steps.decode_tokens + steps.prefill_tokens >= max_batched_tokens).to_numpy()
    work = steps[_WORK].to_numpy(copy=True)
    for before, after in pairwise(steady):
        chunks = others[slice(*others.searchsorted([before, after]))]
        if not len(chunks) or after - before - 1 - len(chunks) > _MOST_DECODES_BETWEEN:
            continue
        first, last = chunks[0], chunks[-1]
        if len(chunks) > 1 and not _are_like_chunks(steps.iloc[first : last + 1], is_full[chunks]):
            continue
        decodes_ms = (first - before - 1) * logged_ms[before]
        decodes_ms += (after - last - 1) * logged_ms[after]
        own_ms[chunks] = (logged_ms[before + 1 : after].sum() - decodes_ms) / len(chunks)
        work[chunks] = work[chunks].mean(axis=0)
    own = steps.assign(step_ms=own_ms, **dict(zip(_WORK, work.T, strict=True)))
    return own[(own_ms > 0) & (steps.after_idle == 0)]


def _are_like_chunks(steps: pd.DataFrame, is_full: NDArray) -> bool:
    """Whether a mean of these steps has their mean time: none is small, or may hold a load."""
    is_large = steps.prefill_tokens >= _LEAST_CHUNK_SHARE * steps.prefill_tokens.max()
    is_plain = (steps.entering == 0) & (steps.after_idle == 0)
    return bool(is_full[:-1].all() and (is_large & is_plain).all())
