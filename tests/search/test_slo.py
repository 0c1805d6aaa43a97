import math

import pytest
from support.toy import LLAMA, replay, toy_profile

from loratwin.profile import load_profile
from loratwin.search import ServedShare, Slo, best_cell
from loratwin.twin import ServerConfig, simulate
from loratwin.workload import Scenario

LOOSE = Slo(ttft_ms=60_000, tpot_ms=2000)


def test_request_that_never_finishes_is_a_miss():
    hog = [(0, 0, 1, 500)] + [(second, 0, 1, 1) for second in range(20)]
    traffic = replay(*hog, (1, 1, 1, 1), duration_s=100)
    outcome = simulate(toy_profile(), traffic, ServerConfig(1))
    assert outcome.ttft.p99_ms == pytest.approx(1000)
    assert LOOSE.assess(outcome).tail_ttft_ms == math.inf


def test_growing_queue_fails_although_every_request_is_in_time():
    def assess(gap_s):
        traffic = replay(*((gap_s * i, 0, 1, 1) for i in range(500)))
        return LOOSE.assess(simulate(toy_profile(max_sequences=1), traffic, ServerConfig(1)))

    assert assess(1.1).strain < 1 < assess(0.9).strain
    assert assess(0.9).tail_ttft_ms < LOOSE.ttft_ms


def test_stricter_criteria_choose_fewer_adapters():
    criteria = (ServedShare(), Slo(headroom=0), Slo(headroom=1.5))
    arguments = (load_profile(LLAMA), Scenario((0.2,), (16,)))
    cells = [best_cell(*arguments, criterion=each) for each in criteria]
    assert cells[0].adapters > cells[1].adapters > cells[2].adapters
    assert cells[1].outcome.ttft.p99_ms <= 2000
