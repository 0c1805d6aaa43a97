"""What the host's work for LoRA adds, on steps that otherwise take one second."""

import pytest
from support.toy import replay, toy_profile

from loratwin import ServerConfig, simulate
from loratwin.core.profile import LoadCosts
from loratwin.core.profile.costs import HostCosts, Physics


def last_end_s(rows, server, is_async=False, load=None, ranks=(8,) * 4, **host):
    profile = toy_profile(async_scheduling=is_async, load=load)
    profile = profile.model_copy(update={"physics": Physics(host=HostCosts(**host))})
    requests = simulate(profile, replay(*rows, ranks=ranks), server).requests
    return (requests["arrival_s"] + requests["e2e_ms"] / 1e3).max()


@pytest.mark.parametrize("is_async", [False, True])
def test_only_a_changed_batch_is_paid_for(is_async):
    """It changes as both requests prefill, as they begin to decode, and as the shorter ends."""
    rows = [(0, 0, 4, 50), (0, 0, 4, 20)]
    end_s = last_end_s(rows, ServerConfig(1), is_async, batch_change_ms=100, unhidden_ms=10)
    assert end_s == pytest.approx(50 + 3 * (0.1 + 0.01 * is_async))


def test_server_without_lora_pays_for_no_change():
    assert last_end_s([(0, -1, 4, 9)], ServerConfig(0), ranks=(), batch_change_ms=100) == 9


def test_work_that_a_change_uncovers_is_not_paid_twice_by_a_slow_host():
    assert last_end_s([(0, 0, 4, 9)], ServerConfig(1), True, step_ms=2000, unhidden_ms=500) == 18


@pytest.mark.parametrize(("cpu_slots", "listed"), [(None, 4), (3, 3), (99, 4)])
def test_each_adapter_of_a_step_lists_all_in_cpu_memory(cpu_slots, listed):
    rows, server = [(0, 2, 4, 10), (0, 3, 4, 10)], ServerConfig(2, cpu_slots)
    end_s = last_end_s(rows, server, adapter_ms=1, listed_adapter_ms=10)
    assert end_s == pytest.approx(10 * (1 + 2 * (0.001 + 0.01 * listed)))


@pytest.mark.parametrize(("host_ms", "stall_s"), [(0, 0), (700, 0.3), (1000, 0.6)])
def test_load_is_hidden_only_in_time_that_the_host_has_to_spare(host_ms, stall_s):
    rows, load = [(0, 3, 4, 20), (5.5, 0, 4, 2)], LoadCosts(cpu_ms=600, reload_factor=0)
    end_s = last_end_s(rows, ServerConfig(2), True, load, step_ms=host_ms)
    assert end_s == pytest.approx(20 + stall_s)
