"""The estimate's errors and verdicts on the public runs, each judged without its own site."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from loratwin.core.estimate.constants import Constants, SiteError
from loratwin.core.estimate.gpu_memory import weight_bytes
from loratwin.core.estimate.kernels import memory_ms
from loratwin.core.profile import Profile
from loratwin.core.profile.margin import margin_of
from loratwin.core.progress import progress
from loratwin.core.search.slo import Slo
from loratwin.measure.fit_estimates.public_runs import Figures, PublicRun

ERRORS = {
    "tpot_ms": "tpot_pct",
    "ttft_ms": "ttft_pct",
    "output_tok_s": "throughput_pct",
    "tail_ttft_ms": "tail_ttft_pct",
}
KINDS = ["site", "has_lora", "family"]
_TARGET = Slo()


def score_runs(runs: list[PublicRun], constants_for: Callable[[str], Constants]) -> pd.DataFrame:
    """A row for each run, with its signed errors. `constants_for` takes the run's site."""
    rows = []
    for run in progress(runs, "Simulating the public runs", len(runs)):
        simulated = run.simulate(constants_for(run.site))
        errors_pct = 100 * np.expm1(run.log_errors(simulated))
        rows.append(
            {
                "site": run.site,
                "split": run.split,
                "gpu_type": run.server.gpu.name,
                "family": run.family,
                "has_lora": run.config.slots > 0,
                "caveat": run.caveat,
                "null_tpot_pct": 100 * (_null_tpot_ms(run) / run.measured.tpot_ms - 1),
                "longest_tokens": run.traffic[0].longest_request_tokens,
                **{f"measured_{name}": value for name, value in run.measured._asdict().items()},
                **simulated._asdict(),
                **dict(zip(ERRORS.values(), errors_pct, strict=True)),
            }
        )
    return pd.DataFrame(rows)


def without_offered_throughput(scores: pd.DataFrame) -> pd.DataFrame:
    """An open loop that keeps up has the throughput that it is offered, which tests nothing."""
    keeps_up = scores.measured_tail_ttft_ms <= _TARGET.ttft_ms
    return scores.assign(throughput_pct=scores.throughput_pct.mask(keeps_up))


def site_errors(scores: pd.DataFrame) -> tuple[SiteError, ...]:
    """From the runs without a caveat."""
    groups = without_offered_throughput(scores).query("caveat == ''").groupby(KINDS, sort=False)
    table = groups[[*ERRORS.values(), "null_tpot_pct"]].median().round(1)
    table = table.assign(runs=groups.size(), gpu_types=groups.gpu_type.unique().map(sorted))
    rows = table.astype(object).where(table.notna(), None).reset_index().to_dict("records")
    return tuple(map(SiteError.model_validate, rows))


def score_verdicts(runs: list[PublicRun], constants: Constants) -> pd.DataFrame:
    """For each open-loop run with a tail: whether it met the default target, and whether it passes.

    As in `check`, it passes if it meets the target as run, and with the headroom and the margin.
    """
    rows, runs = [], [run for run in runs if run.measured.tail_ttft_ms > 0]
    for run in progress(runs, "Judging the public runs", len(runs)):
        profile = run.estimate(constants.without(run.site))
        slower = margin_of(profile, run.config.slots > 0).slower
        as_estimated = _meets(run.simulate_on(profile)) and _has_headroom(run, profile)
        passes = as_estimated and _has_headroom(run, profile.slowed(slower))
        rows.append((run.site, slower, _meets(run.measured), as_estimated, passes))
    return pd.DataFrame(rows, columns=["site", "slower", "met", "passes_as_estimated", "passes"])


def verdict_counts(verdicts: pd.DataFrame) -> pd.DataFrame:
    """By site, and last over all."""
    met = verdicts.met
    counts = pd.DataFrame(
        {
            "misses": ~met,
            "passed": ~met & verdicts.passes,
            "passed_as_estimated": ~met & verdicts.passes_as_estimated,
            "passes": met,
            "withheld": met & ~verdicts.passes,
            "withheld_as_estimated": met & ~verdicts.passes_as_estimated,
        }
    )
    by_site = counts.groupby(verdicts.site, sort=False).sum()
    return pd.concat([by_site, counts.sum().to_frame("all").T])


def _null_tpot_ms(run: PublicRun) -> float:
    """The time to read the weights. Against a baseline, the null is that nothing changes."""
    return 1.0 if run.baseline else float(memory_ms(run.server.gpu, weight_bytes(run.server)))


def _has_headroom(run: PublicRun, profile: Profile) -> bool:
    return _meets(run.simulate_on(profile, 1 + _TARGET.headroom))


def _meets(figures: Figures) -> bool:
    return figures.tail_ttft_ms <= _TARGET.ttft_ms and not figures.tpot_ms > _TARGET.tpot_ms
