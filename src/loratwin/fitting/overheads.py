"""Fitting what no kernel table holds, so that the twin reproduces whole public runs."""

from collections import Counter
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from loratwin.calibrate.descent import descend
from loratwin.estimate.constants import Constants, GpuFactors, Overheads
from loratwin.fitting.public_runs import FIT, Figures, PublicRun
from loratwin.progress import note

# The log error that counts as one unit of misfit, about the scatter of each figure.
_TOLERANCES = Figures(tpot_ms=0.05, ttft_ms=0.15, output_tok_s=0.05, p95_ttft_ms=0.3)
# Each source's share of the loss, by how fully it states its set-up and how current its vLLM is.
_SOURCE_WEIGHTS = {
    "inferencex": 2.5,
    "blis-training": 1.5,
    "gpustack": 1,
    "rtx4090-lora": 1.5,
    "a10-lora": 0.5,
    "accelmark": 2,
    "nvidia": 0.1,
}
# How far, as a log, a constant may stray from its prior for one unit of misfit. Those that correct
# a kernel table must stay near it.
_OVERHEAD_SPREAD, _FACTOR_SPREAD, _GPU_SPREAD = 0.5, 0.1, 0.3
# The descent forgives large misfits. Priors are scaled down and weighted up to escape that.
_PRIOR_WEIGHT, _PRIOR_SCALE = 0.05, 0.1
# A step of 1 in the descent's units changes a constant by this many spreads.
_SPREADS_PER_UNIT = 8
_DESCENTS = 2
# Its tables are from a far older vLLM than the others, so runs may correct them.
_OLD_TABLES = ("a100-sxm-80gb",)
# For speed, a source gives at most this many runs for each unit of its weight.
_RUNS_PER_WEIGHT = 90


def fit_overheads(start: Constants, runs: list[PublicRun]) -> Constants:
    """Only runs of the `fit` split are looked at."""
    runs = _thinned([run for run in runs if run.split == FIT and _is_telling(run)])
    in_runs = {run.server.gpu for run in runs}
    gpus = sorted(gpu.name for gpu in in_runs if gpu.like or gpu.name in _OLD_TABLES)
    priors = Overheads().model_dump()
    spreads = [_FACTOR_SPREAD if "factor" in name else _OVERHEAD_SPREAD for name in priors]
    scales = _SPREADS_PER_UNIT * np.array(spreads + [_GPU_SPREAD] * 2 * len(gpus))
    measured = np.array([run.measured for run in runs])
    is_known = np.isfinite(measured)
    counts = Counter(run.source for run in runs)
    shares = np.array([_SOURCE_WEIGHTS[run.source] / counts[run.source] for run in runs])
    weights = (shares[:, None] * is_known / is_known.sum(axis=1, keepdims=True).clip(1))[is_known]
    weights = np.append(weights, np.full(len(scales), _PRIOR_WEIGHT / _PRIOR_SCALE**2))

    def constants_at(point: NDArray) -> Constants:
        ratios = iter(np.exp(point * scales))
        values = {name: float(f"{prior * next(ratios):.3g}") for name, prior in priors.items()}
        factors = {
            gpu: GpuFactors(bandwidth=round(next(ratios), 3), flops=round(next(ratios), 3))
            for gpu in gpus
        }
        return start.model_copy(update={"overheads": Overheads(**values), "gpus": factors})

    @lru_cache(8 * len(runs))
    def simulated(number: int, overheads: Overheads, factors: tuple) -> Figures:
        trial = start.model_copy(update={"overheads": overheads, "gpus": dict(factors)})
        return runs[number].simulate(trial)

    def misfits(point: NDArray) -> NDArray:
        trial, figures = constants_at(point), []
        for number, run in enumerate(runs):  # a run is simulated again only if its GPU changed
            names = [gpu.name for gpu in run.server.gpu.lineage if gpu.name in trial.gpus]
            figures.append(
                simulated(number, trial.overheads, tuple((n, trial.gpus[n]) for n in names))
            )
        errors = (np.log(np.array(figures) / measured) / _TOLERANCES)[is_known]
        return np.append(errors, _PRIOR_SCALE * _SPREADS_PER_UNIT * point)

    point, lowest = np.zeros(len(scales)), np.full(len(scales), -1.0)
    # The descent damps its moves against weights of about 1 for each misfit.
    weights *= is_known.sum() / shares.sum()
    for _ in range(_DESCENTS):
        for reached, loss in descend(misfits, weights, point, lowest):
            point = reached
            note(f"Fitting the overheads to {len(runs):,} runs: misfit {loss:.3f}")
    return constants_at(point)


def _is_telling(run: PublicRun) -> bool:
    """Runs with short outputs show the API server, and NVIDIA's have a weight of their own."""
    return run.caveat in ("", "short outputs") or run.source == "nvidia"


def _thinned(runs: list[PublicRun]) -> list[PublicRun]:
    kept = []
    for source, weight in _SOURCE_WEIGHTS.items():
        own = [run for run in runs if run.source == source]
        order = np.random.default_rng(0).permutation(len(own))
        kept += [own[place] for place in sorted(order[: int(weight * _RUNS_PER_WEIGHT)])]
    return kept
