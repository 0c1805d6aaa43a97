import math

import numpy as np
import pytest

from loratwin.core.twin import Latency


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("spread", [0, 0.01, 1, 12])
@pytest.mark.parametrize("count", [1, 2, 3, 101, 5000])
def test_percentiles_are_numpys(count, spread, dtype):
    values = np.random.default_rng(count).lognormal(3, spread, count).astype(dtype)
    exact = values.astype(float)
    expected = [exact.mean(), *np.percentile(exact, [50, 90, 99])]
    assert list(Latency.of(np.insert(values, 1, np.nan))) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("values", [[], [math.nan]])
def test_no_values_give_nan(values):
    assert all(map(math.isnan, Latency.of(np.array(values))))
