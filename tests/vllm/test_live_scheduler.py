import sys

import pytest
from support.vllm_cases import (
    MODES,
    SEEDS,
    seeded_caching_case,
    seeded_case,
    twin_steps,
    vllm_steps,
)

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(sys.platform != "linux", reason="vLLM's packages are for Linux"),
]


@pytest.mark.parametrize("make_case", [seeded_case, seeded_caching_case])
@pytest.mark.parametrize("mode", MODES)
def test_twin_takes_the_same_steps_as_vllm(mode, make_case):
    cases = [make_case(mode, seed) for seed in SEEDS]
    for seed, case, steps in zip(SEEDS, cases, vllm_steps(cases), strict=True):
        assert twin_steps(case) == steps, f"seed {seed}"
