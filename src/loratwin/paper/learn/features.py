"""The paper's eight features of a scenario."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from loratwin.core.workload import Scenario

Feature = Literal[
    "max_rate_per_s",
    "min_rate_per_s",
    "mean_rate_per_s",
    "std_rate_per_s",
    "max_rank",
    "min_rank",
    "mean_rank",
    "std_rank",
]
FEATURES: tuple[Feature, ...] = get_args(Feature)
COLUMN = {feature: column for column, feature in enumerate(FEATURES)}
# None of these falls when one rate rises. The standard deviation can, so it is not among them.
RISING_WITH_RATES: tuple[Feature, ...] = ("max_rate_per_s", "min_rate_per_s", "mean_rate_per_s")
OF_RANKS: tuple[Feature, ...] = ("max_rank", "min_rank", "mean_rank", "std_rank")
NAMES: dict[Feature, str] = {
    "max_rate_per_s": "highest rate",
    "min_rate_per_s": "lowest rate",
    "mean_rate_per_s": "mean rate",
    "std_rate_per_s": "std of rates",
    "max_rank": "highest rank",
    "min_rank": "lowest rank",
    "mean_rank": "mean rank",
    "std_rank": "std of ranks",
}


def features_of(scenario: Scenario) -> tuple[float, ...]:
    """In the order of `FEATURES`."""
    return _statistics(scenario.rates_per_s) + _statistics(scenario.ranks[::-1])


def _statistics(falling: Sequence[float]) -> tuple[float, ...]:
    # fsum rounds once, so the mean is monotone in floating point too.
    count = len(falling)
    mean = math.fsum(falling) / count
    return falling[0], falling[-1], mean, math.dist(falling, (mean,) * count) / math.sqrt(count)
