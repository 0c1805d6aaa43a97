"""Telling steps apart under async scheduling.

The engine does the next step's host work before it collects this step's result. If the next step
is a new batch, that work is long (launching a prefill, loading an adapter) and waits for the GPU,
so the log bills it to this step. Only sums from one unchanged batch to the next are exact.
"""

from itertools import pairwise

import numpy as np
import pandas as pd

# Around a prefill, a batch changes for a few steps. In a longer stretch it has drifted too far
# from the steps at either end for those to price its decodes.
_LONGEST_STRETCH_STEPS = 6


def separate_async_steps(steps: pd.DataFrame) -> pd.DataFrame:
    """The steps whose own time can be known, with that time as `step_ms`.

    A decode step between two like it is right as logged. A lone prefill between two such steps
    gets what is left of the time between them, once the other steps there are priced as they are.
    """
    is_decode = (steps.prefill_tokens == 0) & (steps.entering == 0) & (steps.after_idle == 0)
    repeats = is_decode & is_decode.shift(fill_value=False) & (steps.decode_tokens.diff() == 0)
    steady = np.flatnonzero(repeats & repeats.shift(-1, fill_value=False))
    logged_ms, own_ms = steps.step_ms.to_numpy(), np.full(len(steps), np.nan)
    own_ms[steady] = logged_ms[steady]
    others = np.flatnonzero(~is_decode)
    for before, after in pairwise(steady):
        first, last = others.searchsorted([before, after])
        if last - first != 1 or after - before - 1 > _LONGEST_STRETCH_STEPS:
            continue
        lone = others[first]
        decodes_ms = (lone - before - 1) * logged_ms[before] + (after - lone - 1) * logged_ms[after]
        own_ms[lone] = logged_ms[before + 1 : after].sum() - decodes_ms
    return steps.assign(step_ms=own_ms)[(own_ms > 0) & (steps.after_idle == 0)]
