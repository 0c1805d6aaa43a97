import pytest

from loratwin.core.profile import load_profile
from loratwin.paper.report.inputs import FigureInputs


@pytest.fixture
def inputs():
    return FigureInputs(
        load_profile("h100-64gb-llama-3.1-8b"),
        None,
        rates_per_s=[0.1, 0.05, 0.025],
        ranks=[8, 16],
        slots=64,
        adapters=256,
        all_ranks=[8, 16, 32],
        all_adapters=[16, 128, 384],
        all_slots=[16, 32, 64, 128, 384],
        duration_s=120,
    )
