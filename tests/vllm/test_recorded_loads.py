"""The twin's adapter loads against the mean counts recorded from vLLM's LoRA manager."""

import json

import pytest
from support.vllm_cases import MODES
from support.vllm_loads import RECORDED, TOLERANCE, WORKLOADS, swapping_case, twin_outcome

COUNTS = json.loads(RECORDED.read_text())


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("mode", MODES)
def test_twin_counts_the_activations_recorded_from_vllm(mode, name):
    outcome, (activations, _) = twin_outcome(swapping_case(mode, name)), COUNTS[mode][name]
    assert outcome.cpu_loads + outcome.reloads == pytest.approx(activations, rel=TOLERANCE)


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("mode", MODES)
def test_reloads_come_from_disk_only_without_a_spare_cpu_slot(mode, name):
    case, (_, disk_reads) = swapping_case(mode, name), COUNTS[mode][name]
    outcome = twin_outcome(case)
    from_disk = outcome.disk_loads + outcome.reloads * (case["cpu_slots"] == case["slots"])
    assert from_disk == pytest.approx(disk_reads, rel=TOLERANCE)
