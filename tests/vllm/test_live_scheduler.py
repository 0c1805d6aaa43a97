import sys
from itertools import product

import pytest
from support.vllm_cases import (
    MODES,
    SEEDS,
    cases_of,
    twin_steps,
    vllm_steps,
)

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(sys.platform != "linux", reason="vLLM's packages are for Linux"),
]


@pytest.mark.parametrize("version", dict(MODES.values()))
def test_twin_takes_the_same_steps_as_vllm(version):
    """All of a version's cases go to one process, since importing vLLM takes longest."""
    modes = [mode for mode in MODES if MODES[mode][0] == version]
    keys = list(product(cases_of(version), modes, SEEDS))
    cases = [make_case(mode, seed) for make_case, mode, seed in keys]
    for key, case, steps in zip(keys, cases, vllm_steps(cases), strict=True):
        assert twin_steps(case) == steps, key
