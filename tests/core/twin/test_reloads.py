import numpy as np
import pytest
from support.toy import replay, toy_profile

from loratwin.core.profile import LoadCosts
from loratwin.core.twin import ServerConfig, simulate


def loads_of_a_plain_lru(before, after, slots, hash_order):
    cache, loads = dict.fromkeys(sorted(before, key=hash_order.__getitem__), True), 0
    for adapter in sorted(after, key=hash_order.__getitem__):
        if not cache.pop(adapter, False):
            loads += 1
            if len(cache) == slots:
                del cache[next(iter(cache))]
        cache[adapter] = True
    return loads


@pytest.mark.parametrize(("leaving", "joining", "spare"), [(1, 1, 0), (3, 2, 0), (2, 3, 1)])
def test_reloads_are_the_mean_of_a_plain_lru_over_hash_orders(leaving, joining, spare):
    staying, generator = 90, np.random.default_rng(0)
    adapters = list(range(staying + leaving + joining))
    before, joiners = adapters[: staying + leaving], adapters[staying + leaving :]
    slots = len(before) + spare
    orders = generator.random((1500, len(adapters))).tolist()
    loads = [loads_of_a_plain_lru(before, adapters[:staying] + joiners, slots, o) for o in orders]

    requests = [(0, adapter, 1, 2 if adapter < staying else 1) for adapter in before]
    requests += [(0.5, adapter, 1, 1) for adapter in joiners]
    profile = toy_profile(blocks=200, max_sequences=200, load=LoadCosts(cpu_ms=1))
    outcome = simulate(profile, replay(*requests, ranks=[8] * len(adapters)), ServerConfig(slots))
    assert outcome.reloads == pytest.approx(sum(loads) / len(loads) - joining, rel=0.15)


def test_a_long_idle_adapter_spares_the_batch():
    requests = [(0, 0, 1, 5), (0, 1, 1, 1), (2.5, 2, 1, 1)]
    assert simulate(toy_profile(), replay(*requests), ServerConfig(2)).reloads == 0


def test_the_last_adapters_start_in_the_slots():
    outcome = simulate(
        toy_profile(), replay((0, 3, 1, 1), (2, 2, 1, 1), (4, 0, 1, 1)), ServerConfig(2)
    )
    assert outcome.per_adapter["cpu_loads"].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(("version", "does_reload"), [("0.32.0", True), ("0.35.0", False)])
def test_a_slot_that_comes_free_a_step_late_spares_the_batch(version, does_reload):
    requests = [(0, 3, 1, 9), (0, 2, 1, 3), (0, 0, 1, 1)]
    profile = toy_profile(vllm_version=version, async_scheduling=True)
    assert (simulate(profile, replay(*requests), ServerConfig(2)).reloads > 0) == does_reload
