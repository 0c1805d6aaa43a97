"""Policies that are a user's own function. Every step takes a second."""

from dataclasses import replace

import numpy as np
import pytest
from support.random_cases import random_case, with_mechanism
from support.toy import replay, toy_profile

from loratwin import InputError, ServerConfig, admission_policy, eviction_policy, simulate

BY_LENGTH = admission_policy(lambda request: request.output_tokens * 1e6)
LRU = eviction_policy(lambda adapter: -adapter.idle_steps)


def run(traffic, *policies, slots=1):
    return simulate(toy_profile(), traffic, ServerConfig(slots, mechanisms=policies))


def adapters_by_first_token(outcome):
    done = outcome.requests
    return done["adapter"][np.argsort(done["arrival_s"] + done["ttft_ms"] / 1e3)].tolist()


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        (BY_LENGTH, [0, 2, 3, 1]),
        (admission_policy(lambda request: -request.rank / 1000), [0, 3, 1, 2]),
        (admission_policy(lambda request: -request.now_s), [0, 3, 2, 1]),
        (admission_policy(lambda request: 7), [0, 1, 2, 3]),
    ],
    ids=["large", "negative fractions", "latest first", "ties by arrival"],
)
def test_the_lowest_priority_is_admitted_first(policy, order):
    requests = (0, 0, 1, 1), (0.1, 1, 1, 300), (0.2, 2, 1, 20), (0.3, 3, 1, 40)
    traffic = replay(*requests, ranks=(8, 16, 8, 32))
    assert adapters_by_first_token(run(traffic, policy)) == order


def test_equal_priorities_give_the_stock_result():
    same = admission_policy(lambda request: 0.0)
    for seed in range(25):
        profile, traffic, server = with_mechanism(random_case(seed), "")[:3]
        stock = simulate(profile, traffic, server).requests["e2e_ms"]
        found = simulate(profile, traffic, replace(server, mechanisms=[same])).requests["e2e_ms"]
        assert found == pytest.approx(stock, rel=1e-5)


@pytest.mark.parametrize(
    ("policy", "order", "loads"),
    [
        (LRU, "ABACA", 3),
        (LRU, "AABCA", 4),
        (eviction_policy(lambda adapter: -adapter.resident_steps), "ABACA", 4),
        (eviction_policy(lambda adapter: adapter.arrived), "AABCA", 3),
        (eviction_policy(lambda adapter: adapter.adapter != 0), "BACB", 3),
    ],
    ids=["lru spares", "lru evicts", "fifo", "lfu", "by number"],
)
def test_the_adapter_of_least_worth_is_evicted(policy, order, loads):
    traffic = replay(*((10 * i, "ABC".index(name), 1, 1) for i, name in enumerate(order)))
    assert run(traffic, policy, slots=2).cpu_loads == loads


def test_an_admission_and_an_eviction_policy_combine_but_two_of_a_kind_do_not():
    traffic = replay((0, 0, 1, 1), (0, 1, 1, 1))
    assert run(traffic, BY_LENGTH, LRU).finished == 2
    with pytest.raises(InputError, match="order of admission"):
        run(traffic, BY_LENGTH, BY_LENGTH)


@pytest.mark.parametrize(
    "function",
    [lambda request: request.colour, lambda request: "first", lambda request: print(request.rank)],
)
def test_a_policy_that_does_not_compile_is_told_what_it_may_use(function):
    with pytest.raises(InputError, match=r"does not compile.*output_tokens"):
        run(replay((0, 0, 1, 1)), admission_policy(function))
