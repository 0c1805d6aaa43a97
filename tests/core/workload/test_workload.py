import math

import numpy as np
import pytest

from loratwin.core.errors import InputError
from loratwin.core.workload import Lengths, Replay, Scenario, ShareGptShape, Workload

FIXED = Lengths.fixed(10, 5)


def requests_of(*arguments, **keywords):
    return Workload(*arguments, **keywords).to_replay().requests


@pytest.mark.parametrize("gap_cv", [1, 3])
def test_each_adapter_gets_its_rate_and_its_burstiness(gap_cv):
    rates = [40, 0, 10, 3]
    requests = requests_of(rates, [8] * 4, FIXED, 5000, gap_cv=gap_cv, base_rate_per_s=7)
    assert np.bincount(requests.adapter + 1) / 5000 == pytest.approx([7, *rates], rel=0.06)
    gaps_s = np.diff(requests.arrival_s[requests.adapter == 0])
    assert gaps_s.std() / gaps_s.mean() == pytest.approx(gap_cv, rel=0.03)


@pytest.mark.parametrize("gap_cv", [1, 2])
def test_same_seed_gives_the_same_bytes(gap_cv):
    def content(seed):
        requests = requests_of([1, 2], [8, 8], Lengths.sharegpt(), 100, seed, gap_cv)
        return b"".join(column.tobytes() for column in requests)

    assert content(3) == content(3) != content(4)


def test_sharegpt_lengths_have_the_shape_asked_for():
    pool = Lengths.sharegpt(ShareGptShape(mean_prompt_tokens=220, mean_output_tokens=190))
    assert pool.prompt_tokens.mean() == pytest.approx(220, rel=0.005)
    assert pool.output_tokens.mean() == pytest.approx(190, rel=0.005)
    assert np.corrcoef(pool.prompt_tokens, pool.output_tokens)[0, 1] < -0.2
    assert pool.longest_request_tokens <= 2048


def test_empirical_lengths_keep_their_pairs():
    requests = requests_of([50], [8], Lengths([1, 100], [7, 2]), 10)
    assert set(zip(requests.prompt_tokens, requests.output_tokens, strict=True)) == {
        (1, 7),
        (100, 2),
    }


def test_scenario_deals_the_highest_rate_first_in_whatever_order_it_is_given():
    workload = Scenario.parse("0.1, 0.4,0.2", "8 32").workload(5, FIXED)
    assert workload.rates_per_s.tolist() == [0.4, 0.2, 0.1, 0.4, 0.2]
    assert sorted(workload.ranks) == [8, 8, 32, 32, 32]


def test_replay_sorts_its_requests_and_drops_those_after_the_end():
    replay = Replay([5, 1, 9], [0, 0, 0], [1, 2, 3], [1, 1, 1], [8], duration_s=6)
    assert replay.requests.prompt_tokens.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Workload([-1], [8], FIXED), "rates has -1"),
        (lambda: Workload([math.nan], [8], FIXED), "rates has nan"),
        (lambda: Workload([1], [8.5], FIXED), "whole numbers"),
        (lambda: Workload([1, 2], [8], FIXED), "each adapter"),
        (lambda: Workload([1e5], [8], FIXED), "over the limit"),
        (lambda: Workload([1], [8], FIXED, math.inf), "duration"),
        (lambda: Replay([0], [1], [1], [1], [8]), "adapter has 1"),
        (lambda: Replay([0], [0], [1], [0], [8]), "output_tokens has 0"),
        (lambda: Scenario.parse("0,4 0,05", "8"), "with a point"),
    ],
)
def test_bad_traffic_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        make()
