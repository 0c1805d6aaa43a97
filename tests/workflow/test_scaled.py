import pytest
from support.toy import LLAMA, toy_profile
from workflow.project import default_config

from loratwin.core.errors import InputError
from loratwin.core.profile import StepCosts, load_profile
from loratwin.paper.pipeline.config import checked_config
from loratwin.paper.pipeline.settings import scaled

SMALL = toy_profile(blocks=1000, step=StepCosts(base_ms=10), max_sequences=40)


def settings_of(**own):
    return checked_config(default_config() | {"testbeds": [{"name": LLAMA, **own}]}).testbeds[0]


def test_h100_gets_the_config_as_written():
    testbed = settings_of()
    for section in (testbed.sweep, testbed.figures):
        assert scaled(section, load_profile(LLAMA)) == section


def test_sweep_and_figures_scale_alike():
    testbed = settings_of()
    sweep, figures = scaled(testbed.sweep, SMALL), scaled(testbed.figures, SMALL)
    assert sweep.slots == sweep.adapters == (1, 2, 4, 6, 8, 10, 12, 16, 20, 24)
    assert (figures.slots, figures.adapters) == (4, 16)
    assert figures.rates_per_s == sweep.rates_per_s[4:7] != testbed.figures.rates_per_s


def test_testbeds_own_values_are_not_scaled():
    sweep = scaled(settings_of(sweep={"slots": [16, 8]}).sweep, SMALL)
    assert (sweep.slots, sweep.adapters[-1]) == ((16, 8), 24)


def test_own_values_that_clash_with_scaled_ones_are_named():
    with pytest.raises(InputError, match=r"capacity of toy.*no cell is valid"):
        scaled(settings_of(sweep={"slots": [64]}).sweep, SMALL)
