import math

import numpy as np
import pytest
from support.toy import replay, toy_profile

from loratwin.core.twin import Latency, ServerConfig, simulate
from loratwin.core.twin.latency import tail_ms


@pytest.mark.parametrize("count", [1, 2, 3, 100, 5001])
def test_percentile_is_the_least_latency_that_its_share_meets(count):
    values = np.random.default_rng(count).lognormal(3, 1, count).astype("f4")
    tails = np.percentile(values, [50, 90, 99], method="inverted_cdf").tolist()
    latency = Latency.of(np.insert(values, 1, np.nan))
    assert latency == (pytest.approx(values.mean(dtype=float)), *tails)
    assert tail_ms(values, 0, 0.99) == latency.p99_ms


@pytest.mark.parametrize(("missed", "expected_ms"), [(0, 198), (2, 200), (3, math.inf)])
def test_requests_that_never_finish_take_the_last_places(missed, expected_ms):
    assert tail_ms(np.arange(200.0, 0, -1), missed, 0.99) == expected_ms


@pytest.mark.parametrize("values", [[], [math.nan]])
def test_no_values_give_nan(values):
    assert all(map(math.isnan, Latency.of(np.array(values))))


@pytest.mark.parametrize(("most_open", "waited_ms"), [(None, 98_500), (1, 100_000)])
def test_starved_request_shows_in_the_percentiles_but_not_in_the_means(most_open, waited_ms):
    """The second holds the only slot to the end. The third waits for it, or is turned away."""
    traffic = replay((0, 0, 1, 1), (1.25, 0, 1, 500), (1.5, 1, 1, 1), duration_s=100)
    outcome = simulate(toy_profile(max_open_requests=most_open), traffic, ServerConfig(1))
    assert outcome.ttft == (1000, 1000, waited_ms, waited_ms)
    assert outcome.e2e.mean_ms == 1000 and outcome.e2e.p99_ms == max(98_750, waited_ms)
    assert outcome.summary()["p99_ttft_ms"] == waited_ms
    assert outcome.summary(finished_only=True)["p99_ttft_ms"] == 1000
