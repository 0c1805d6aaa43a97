import math

import pytest
from workflow.project import LLAMA, default_config

from loratwin.core.errors import InputError
from loratwin.paper.pipeline.config import checked_config
from loratwin.paper.pipeline.shards import shard_scenarios


def config_with(key, value):
    fields = default_config()
    section, _, name = key.rpartition(".")
    (fields[section] if section else fields)[name] = value
    return checked_config(fields)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("sweep.slot", [16], "sweep.slot: unknown key"),
        ("sweep.rates_per_s", [1, 2, -3], "sweep.rates_per_s.2"),
        ("sweep.rates_per_s", [1, 2, math.nan], "sweep.rates_per_s.2"),
        ("sweep.rates_per_s", [1, 2], "at least 3"),
        ("sweep.rates_per_s", [1, 2, 2], "twice"),
        ("sweep.rates_per_s", [1, 2, 9000], "over 50,000,000 requests"),
        ("sweep.slots", [1000], "no cell is valid"),
        ("sweep.served_share", 90, "served_share"),
        ("sweep", 3, "sweep"),
        ("general.scenarios", 1_000_001, "general.scenarios"),
        ("general", {"scenarios": 10**6, "scenarios_per_shard": 10}, "raise scenarios_per_shard"),
        ("seed", -1, "seed"),
        ("published", "no/such/archive", "does not exist"),
        ("results", ".", "nothing but results"),
        ("results", "results/expected", "nothing but results"),
        ("testbeds", LLAMA, "give a list"),
        ("testbeds", [], "testbeds"),
        ("testbeds", [LLAMA, LLAMA], "twice"),
        ("testbeds", ["a100"], f"no shipped profile.*{LLAMA}"),
        ("testbeds", [{"name": "mine", "profile": "absent.json"}], "Unknown profile"),
        ("testbeds", [{"name": "mine", "measurements": "absent"}], "no folder of measurements"),
        ("testbeds", [{"name": "logs"}], "is taken"),
        ("testbeds", [{"name": LLAMA, "sweep": {"shard": 1}}], "sweep.shard: unknown key"),
    ],
)
def test_bad_value_is_named(key, value, message):
    with pytest.raises(InputError, match=message):
        config_with(key, value)


def test_numbers_may_come_as_text_as_nested_values_on_the_command_line_do():
    assert config_with("sweep.slots", ["16", "32"]).sweep.slots == (16, 32)


def test_testbed_overrides_some_keys_and_inherits_the_rest():
    config = config_with("testbeds", [{"name": LLAMA, "sweep": {"slots": [4]}}])
    own = {"slots": (4,), "as_given": ("slots",)}
    assert config.testbed(LLAMA).sweep == config.sweep.model_copy(update=own)


@pytest.mark.parametrize("shards", [1, 7, 500])
def test_shards_split_the_full_grid_by_whole_rate_triples(shards):
    sweep = config_with("sweep.shards", shards).sweep
    seen = []
    for shard in range(sweep.shard_count)[:7]:
        scenarios = shard_scenarios(sweep, shard)
        assert len(scenarios) == 10 * len({each.rates_per_s for each in scenarios}) > 0
        seen += scenarios
    assert len(set(seen)) == len(seen) == (70 if shards == 500 else 1200)


def test_wider_general_sweep_keeps_the_finished_shards():
    usual, wide = (config_with("general.scenarios", n).general.shards for n in (400, 999_950))
    assert wide[: len(usual)] == usual
    assert [number for shard in wide for number in shard] == list(range(999_950))
