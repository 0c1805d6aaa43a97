import sys

import pytest
from support.vllm_cases import MODES
from support.vllm_loads import TOLERANCE, swapping_case, twin_outcome, vllm_counts

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(sys.platform != "linux", reason="vLLM's packages are for Linux"),
]

SAMPLE = (
    "4 slots, full, skewed",
    "16 slots, light, even",
    "16 slots, no spare CPU slot",
    "8 slots, preempting",
    "64 slots, overloaded, even",
)


# None of these hash seeds is among the recorded ones.
@pytest.mark.parametrize(("version", "hash_seed"), [("0.8.5", 11), ("0.32.0", 12), ("0.36.0", 13)])
def test_twin_counts_the_loads_of_vllms_lora_manager(version, hash_seed):
    keys = [(mode, name) for mode in MODES if MODES[mode][0] == version for name in SAMPLE]
    cases = [swapping_case(*key) for key in keys]
    # One hash order's count can be a third from the mean, which is what the twin gives.
    cases = [case | {"namings": max(case["namings"], 12)} for case in cases]
    for key, case, counts in zip(keys, cases, vllm_counts(cases, hash_seed), strict=True):
        activations, evictions, _ = counts.T
        assert (evictions == activations).all(), key  # the slots are full from the start
        outcome = twin_outcome(case)
        mean = activations.sum() / case["namings"]
        assert outcome.cpu_loads + outcome.reloads == pytest.approx(mean, rel=TOLERANCE), key
