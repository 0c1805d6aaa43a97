"""A plan that starts from an earlier one."""

from dataclasses import replace

import numpy as np
import pytest
from support.judge import worst_ratio
from support.toy import LLAMA

from loratwin import InputError, Workload, load_profile, make_plan
from loratwin.paper.studies.logs import Mix
from loratwin.plan.earlier import moved_adapters

PROFILE = load_profile(LLAMA)
MIX = Mix(200, 60, zipf=0.7, ranks=(8, 16, 32))


def day(number, times=1.0):
    """The same adapters, with new arrivals and rates that drift by about a fifth."""
    usual = MIX.workload(PROFILE.lengths, 200)
    drift = np.random.default_rng(number).lognormal(0, 0.2, MIX.adapters)
    drawn = Workload(times * drift * usual.rates_per_s, usual.ranks, PROFILE.lengths, 200, number)
    return replace(MIX.log(PROFILE, 200), requests=drawn.to_replay().requests)


@pytest.fixture(scope="module")
def first():
    return make_plan(PROFILE, day(1))


def test_same_traffic_changes_no_server(first):
    again = make_plan(PROFILE, day(1), earlier=first)
    assert again.moved_adapters == ()
    assert [(g.adapters, g.max_loras) for g in again.gpus] == [
        (g.adapters, g.max_loras) for g in first.gpus
    ]


@pytest.mark.parametrize("number", [2, 3])
def test_like_traffic_moves_at_most_a_tenth(first, number):
    log = day(number, times=1 + first.growth)  # so that no server has room to spare
    second = make_plan(PROFILE, log, earlier=first)
    assert second.meets_target and worst_ratio(second, PROFILE, log) <= 1
    fresh = moved_adapters(first, make_plan(PROFILE, log))
    assert 0 < len(second.moved_adapters) <= MIX.adapters / 10 < len(fresh)


def test_more_traffic_adds_servers_and_the_old_keep_their_numbers(first):
    log = day(2, times=1.8)
    second = make_plan(PROFILE, log, earlier=first)
    assert len(second.gpus) > len(first.gpus) and worst_ratio(second, PROFILE, log) <= 1
    for old, new in zip(first.gpus, second.gpus, strict=False):
        assert len(set(old.adapters) & set(new.adapters)) > len(old.adapters) / 2


def test_new_adapters_are_placed_and_do_not_count_as_moved(first):
    log = day(1)
    second = make_plan(PROFILE, replace(log, names=(*log.names[:-1], "new")), earlier=first)
    placed = {name for gpu in second.gpus for name in gpu.adapters}
    assert "new" in placed - set(second.moved_adapters) and log.names[-1] not in placed


@pytest.mark.parametrize("options", [{"gpus": 3}, {"layout": "pool"}])
def test_earlier_plan_fixes_the_layout_and_the_servers(first, options):
    with pytest.raises(InputError, match="Leave out"):
        make_plan(PROFILE, day(1), earlier=first, **options)
