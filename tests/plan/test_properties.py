"""What holds for any plan, on logs with phases, bursts and long tails."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from support.judge import replayed, uneven_log, worst_ratio
from support.toy import LLAMA

from loratwin import Slo, load_profile, make_plan, read_traffic

PROFILE = load_profile(LLAMA)
SEEDS = range(4)
STRETCH_S = 60


def plan_for(log, slo=None, **options):
    return make_plan(PROFILE, log, slo, stretch_s=STRETCH_S, **options)


@cache
def case(seed):
    log = uneven_log(PROFILE, seed, rate_per_s=18 + 6 * seed)
    return log, plan_for(log)


def thinned(log, share, seed=0):
    is_kept = np.random.default_rng(seed).random(len(log.requests.adapter)) < share
    return replace(log, requests=log.requests.take(is_kept))


@pytest.mark.parametrize("seed", SEEDS)
def test_plan_holds_in_an_independent_replay(seed):
    log, plan = case(seed)
    assert plan.meets_target and len(plan.gpus) > 1
    assert worst_ratio(plan, PROFILE, log) <= 1
    tpot_ms = np.nanmean(replayed(plan, PROFILE, log)["tpot_ms"])
    assert plan.mean_tpot_ms == pytest.approx(tpot_ms, rel=0.05)


def test_independent_replay_refutes_too_few_gpus():
    log, plan = case(1)
    small = plan_for(log, gpus=len(plan.gpus) // 2)
    assert not small.meets_target and worst_ratio(small, PROFILE, log) > 1


@pytest.mark.parametrize("seed", SEEDS)
def test_looser_target_or_less_traffic_needs_no_more_gpus(seed):
    log, plan = case(seed)
    easier = [
        plan_for(log, Slo(ttft_ms=5000)),
        plan_for(log, Slo(tpot_ms=2 * plan.target.tpot_ms, headroom=0.1)),
        plan_for(thinned(log, 0.8)),
    ]
    assert all(each.meets_target and len(each.gpus) <= len(plan.gpus) for each in easier)


@pytest.mark.parametrize(("seed", "step_s"), [(0, 0.001), (1, 1), (2, 60), (3, None)])
def test_names_the_order_of_rows_and_the_clock_change_nothing(seed, step_s, tmp_path):
    log, generator = case(seed)[0], np.random.default_rng(seed)
    table = pd.DataFrame(log.requests._asdict()).assign(rank=log.ranks[log.requests.adapter])
    if step_s:
        table = table.assign(time=table.pop("arrival_s") // step_s * step_s)
    else:
        rates = table.groupby(["adapter", "rank"]).size() / log.span_s
        table = rates.round(1).rename("rate").reset_index()

    def figures(numbers, rows, origin_s):
        own = rows.assign(adapter=[f"lora-{numbers[each]}" for each in rows.adapter])
        own = own.assign(time=own.time + origin_s) if step_s else own
        own.to_csv(tmp_path / "log.csv", index=False, float_format="%.3f")
        plan = plan_for(read_traffic(tmp_path / "log.csv", PROFILE))
        return plan.verdict, plan.growth, [(g.max_loras, g.judged_p99_ttft_ms) for g in plan.gpus]

    shuffled = table.sample(frac=1, random_state=seed)
    count = len(log.names)
    assert figures(range(count), table, 0) == figures(generator.permutation(count), shuffled, 1.8e9)


@pytest.mark.parametrize("options", [{}, {"gpus": 2}, {"layout": "pool", "gpus": 2}, {"spare": 1}])
def test_verdict_rows_and_worst_stretch_agree(options):
    plan = plan_for(case(3)[0], Slo(tpot_ms=50), **options)
    target, worst = plan.target, plan.worst_window

    def ratio(ttft_ms, tpot_ms):
        return max(ttft_ms / target.ttft_ms, tpot_ms / target.tpot_ms)

    ratios = [ratio(gpu.judged_p99_ttft_ms, gpu.judged_mean_tpot_ms) for gpu in plan.gpus]
    assert [each <= 1 for each in ratios] == [gpu.meets_target for gpu in plan.gpus]
    assert plan.meets_target == (max(ratios) <= 1) == ("gpus" not in options)
    assert ratio(worst.p99_ttft_ms, worst.mean_tpot_ms) == max(ratios)


def test_dropping_a_thousandth_of_the_rows_keeps_the_count():
    counts = [
        (len(plan.gpus), len(plan_for(thinned(log, 0.999)).gpus)) for log, plan in map(case, SEEDS)
    ]
    assert all(before == after for before, after in counts), counts


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_plan_is_as_roomy_as_one_for_that_many_gpus(seed):
    log, plan = case(seed)
    assert plan.growth >= max(0, plan_for(log, gpus=len(plan.gpus)).growth - 0.05)


@pytest.mark.parametrize("router", ["scorers", "least-loaded", "round-robin"])
def test_pool_has_every_adapter_on_every_replica_and_holds(router):
    log, _ = case(0)
    pool = plan_for(log, layout="pool", router=router)
    assert pool.meets_target and {gpu.adapters for gpu in pool.gpus} == {log.names}
    assert len({gpu.max_loras for gpu in pool.gpus}) == 1
    assert worst_ratio(pool, PROFILE, log, seed=0) <= 1


def test_other_layout_is_sized_only_for_a_comparison():
    log, plan = case(0)
    assert (plan.pool_gpus, plan.baselines) == (None, {})
    pool, compared = plan_for(log, layout="pool", compare=True), plan_for(log, compare=True)
    assert (compared.pool_gpus, pool.search_gpus) == (len(pool.gpus), len(plan.gpus))
    assert compared.gpus == plan.gpus


@pytest.mark.parametrize("layout", ["placement", "pool"])
def test_spare_covers_the_loss_of_any_one_server(layout):
    log, _ = case(0)
    bare, plan = (plan_for(log, layout=layout, spare=spare) for spare in (0, 1))
    assert plan.meets_target and len(plan.gpus) > len(bare.gpus)
    for lost in [None, *range(len(plan.gpus))]:
        assert worst_ratio(plan, PROFILE, log, lost=lost, seed=0) <= 1
