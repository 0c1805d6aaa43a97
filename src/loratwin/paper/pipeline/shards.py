"""The sweep, cut into jobs."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.search.optimum import Grid
from loratwin.core.workload import Scenario
from loratwin.paper.pipeline.intermediates import read_labels
from loratwin.paper.pipeline.settings import SweepSettings
from loratwin.paper.sweep import label_scenarios, scenario_grid


def shard_scenarios(sweep: SweepSettings, shard: int) -> list[Scenario]:
    """Whole rate triples, which share work, dealt in turn so that shards take about as long."""
    scenarios = scenario_grid(sweep.rates_per_s, sweep.ranks)
    triples = list(dict.fromkeys(scenario.rates_per_s for scenario in scenarios))
    own = set(triples[shard :: sweep.shard_count])
    return [scenario for scenario in scenarios if scenario.rates_per_s in own]


def label_shard(profile: Profile, sweep: SweepSettings, shard: int, seed: int) -> pd.DataFrame:
    grid = Grid(adapters=tuple(sorted(sweep.adapters)), slots=tuple(sorted(sweep.slots)))
    scenarios = shard_scenarios(sweep, shard)
    return label_scenarios(profile, scenarios, grid, sweep.criterion, sweep.duration_s, seed)


def scenario_count(sweep: SweepSettings) -> int:
    return len(scenario_grid(sweep.rates_per_s, sweep.ranks))


def gather_labels(sweep: SweepSettings, shard_paths: Iterable[str | Path]) -> pd.DataFrame:
    """The shards' rows, in an order that does not depend on the number of shards."""
    labels = pd.concat(
        read_labels(path, len(shard_scenarios(sweep, shard)))
        for shard, path in enumerate(shard_paths)
    )
    scenarios = list(map(Scenario.parse, labels["rates"], labels["ranks"]))
    keys = [([-rate for rate in each.rates_per_s], each.ranks) for each in scenarios]
    return labels.iloc[sorted(range(len(keys)), key=keys.__getitem__)]
