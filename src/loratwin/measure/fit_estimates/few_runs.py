"""How far three runs of a set-up cut the estimate's error on its other runs.

Usage: python -m loratwin.measure.fit_estimates.few_runs FOLDER_OF_PUBLIC_RUNS
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from loratwin.core.estimate.constants import Constants, shipped_constants
from loratwin.core.progress import progress
from loratwin.measure.calibrate.from_latencies import fit_correction
from loratwin.measure.fit_estimates.public_runs import FIT, PublicRun
from loratwin.measure.fit_estimates.scores import ERRORS
from loratwin.measure.fit_estimates.sites import read_public_runs

_GIVEN, _LEAST_OTHERS = 3, 2


def set_ups(runs: list[PublicRun]) -> list[list[PublicRun]]:
    """The runs of one site on one GPU, model, weight type and vLLM, where there are enough."""
    groups = defaultdict(list)
    for run in runs:
        server = run.server
        key = (server.gpu.name, server.gpus, server.model.shape.name, server.weights.name)
        # An observation is of one server, whose requests do not wait for each other.
        if not (run.caveat or run.router or run.tail_bound or run.baseline) and run.chats is None:
            groups[run.site, *key, server.vllm_version, server.options.enforce_eager].append(run)
    return [
        group
        for group in groups.values()
        if sum(run.split == FIT for run in group) >= _GIVEN and len(group) >= _GIVEN + _LEAST_OTHERS
    ]


def given_runs(group: list[PublicRun]) -> list[PublicRun]:
    """The lightest, the middle and the heaviest by TPOT or else by throughput.

    A test row is never fitted on.
    """
    allowed = [run for run in group if run.split == FIT]
    allowed.sort(
        key=lambda run: np.nan_to_num([run.measured.tpot_ms, run.measured.output_tok_s]).tolist()
    )
    return [allowed[0], allowed[len(allowed) // 2], allowed[-1]]


def errors_on_other_runs(group: list[PublicRun], constants: Constants) -> pd.DataFrame:
    given, rows, constants = given_runs(group), [], constants.without(group[0].site)
    correction = fit_correction([(run.estimate(constants), run.observation()) for run in given])
    for run in (run for run in group if not any(run is each for each in given)):
        estimate = run.estimate(constants)
        for when, profile in (("before", estimate), ("after", correction.applied_to(estimate))):
            errors = 100 * np.abs(np.divide(run.simulate_on(profile), run.measured) - 1)
            named = dict(zip(ERRORS.values(), errors, strict=True))
            rows.append({"site": run.site, "when": when, **named})
    return pd.DataFrame(rows)


def summary(errors: pd.DataFrame) -> pd.DataFrame:
    """Mean absolute errors by site, and over all."""
    groups = pd.concat([errors, errors.assign(site="all")]).groupby(["site", "when"], sort=False)
    return groups.mean().round(1).assign(runs=groups.size())


def main(folder: str) -> None:
    groups, constants = set_ups(read_public_runs(Path(folder))), shipped_constants()
    errors = [
        errors_on_other_runs(group, constants)
        for group in progress(groups, "Calibrating each set-up", len(groups))
    ]
    print(f"Simulated against measured, on {len(groups)} set-ups:")
    print(summary(pd.concat(errors)).to_string())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
