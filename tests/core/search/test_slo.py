import pytest
from pydantic import TypeAdapter, ValidationError
from support.toy import LLAMA, replay, toy_profile

from loratwin.core.profile import load_profile
from loratwin.core.search import ServedShare, Slo
from loratwin.core.search.optimum import best_cell
from loratwin.core.search.slo import SloInConfig, SloInPlan
from loratwin.core.twin import ServerConfig, simulate
from loratwin.core.workload import Scenario

LOOSE = Slo(ttft_ms=60_000, tpot_ms=2000)


def test_request_that_never_finishes_is_a_miss():
    hog = [(0, 0, 1, 500)] + [(second, 0, 1, 1) for second in range(20)]
    traffic = replay(*hog, (1, 1, 1, 1), duration_s=100)
    outcome = simulate(toy_profile(), traffic, ServerConfig(1))
    assert outcome.requests["ttft_ms"].max() == pytest.approx(1000)
    assert LOOSE.assess(outcome).tail_ttft_ms == pytest.approx(99_000)
    assert not LOOSE.is_met_by(outcome)


def test_growing_queue_fails_although_every_request_is_in_time():
    def assess(gap_s):
        traffic = replay(*((gap_s * i, 0, 1, 1) for i in range(500)))
        return LOOSE.assess(simulate(toy_profile(max_sequences=1), traffic, ServerConfig(1)))

    assert assess(1.1).slo_ratio < 1 < assess(0.9).slo_ratio
    assert assess(0.9).tail_ttft_ms < LOOSE.ttft_ms


def test_stricter_criteria_choose_fewer_adapters():
    criteria = (ServedShare(), Slo(headroom=0), Slo(headroom=1.5))
    arguments = (load_profile(LLAMA), Scenario((0.2,), (16,)))
    cells = [best_cell(*arguments, criterion=each) for each in criteria]
    assert cells[0].adapters > cells[1].adapters > cells[2].adapters
    assert cells[1].outcome.ttft.p99_ms <= 2000


def test_config_and_plan_store_the_same_type_by_its_released_keys():
    slo = TypeAdapter(SloInConfig).validate_python({"ttft_p99_ms": 500})
    assert slo == Slo(ttft_ms=500)
    keys = {"ttft_p99_ms": 500, "tpot_ms": 100, "headroom": 0.2}
    assert TypeAdapter(SloInPlan).dump_python(slo) == keys


@pytest.mark.parametrize(
    ("kind", "keys", "problem"),
    [
        (SloInConfig, {"ttft_ms": 500}, "ttft_ms"),
        (SloInConfig, {"headroom": -1}, "headroom"),
        (SloInConfig, {"tpot_ms": float("nan")}, "tpot_ms"),
        (SloInPlan, {"ttft_p99_ms": 500, "tpot_ms": 100}, "headroom"),
    ],
)
def test_bad_stored_target_is_refused_by_key(kind, keys, problem):
    with pytest.raises(ValidationError) as refusal:
        TypeAdapter(kind).validate_python(keys)
    assert refusal.value.errors()[0]["loc"] == (problem,)
