"""Fitting what no kernel table holds, so that the twin reproduces whole public runs."""

from collections import Counter
from functools import cache, lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from loratwin.core.estimate.constants import (
    FAMILY_OVERHEADS,
    Constants,
    Fitted,
    GpuFactors,
    Overheads,
)
from loratwin.core.estimate.profile import profile_of
from loratwin.core.estimate.server import Server
from loratwin.core.profile import Profile
from loratwin.measure.fit_estimates.public_runs import FIT, Figures, PublicRun
from loratwin.measure.least_squares import Problem

# The log error that counts as one unit of misfit, about the scatter of each figure.
_TOLERANCES = Figures(tpot_ms=0.05, ttft_ms=0.15, output_tok_s=0.05, tail_ttft_ms=0.3)
# A site's runs share their errors, so together they count as this many independent figures.
_FIGURES_PER_SITE = 10
# A source of several machines counts as more sites, and one that states little as less.
_SITE_WEIGHTS = {"inferencex": 2.5, "accelmark": 2, "nvidia": 0.1, "a100-pair": 0.2}
_SITE_WEIGHTS |= {"h100-nvl-pair": 0.2}
# For speed, a site gives at most this many runs for each unit of its weight. The paper's are long.
_RUNS_PER_WEIGHT, _MOST_OF_THE_PAPER = 90, 40
# How far, as a log, a constant may stray from its prior for one unit of misfit. Those that correct
# a kernel table must stay near it.
_OVERHEAD_SPREAD, _FACTOR_SPREAD, _GPU_SPREAD = 0.5, 0.1, 0.15
# Its tables are from a far older vLLM than the others, so runs may correct them.
_OLD_TABLES = ("a100-sxm-80gb",)
# The twin is chaotic at small scales, so slopes are taken over this many spreads each way.
_SLOPE_SPREADS, _PROBE = 0.5, 0.1


class OverheadFit:
    """A point of the fit holds each constant's distance from its prior, in spreads.

    Only runs of the `fit` split are looked at. Dense models and mixtures of experts set all but
    the `FAMILY_OVERHEADS`. With `of_families`, the other runs then set those, from `start`.
    """

    def __init__(self, start: Constants, runs: list[PublicRun], of_families: bool = False) -> None:
        self._start, runs = start, [run for run in runs if run.split == FIT and _is_telling(run)]
        self._runs = _thinned(
            [r for r in runs if (r.family in ("dense", "experts")) != of_families]
        )
        in_runs = set() if of_families else {run.server.gpu for run in self._runs}
        self._gpus = sorted(gpu.name for gpu in in_runs if gpu.like or gpu.name in _OLD_TABLES)
        self._priors = {n: v for n, v in Overheads() if (n in FAMILY_OVERHEADS) == of_families}
        spreads = [_FACTOR_SPREAD if "factor" in n else _OVERHEAD_SPREAD for n in self._priors]
        self._spreads = np.array(spreads + [_GPU_SPREAD] * 2 * len(self._gpus))
        self._profile = lru_cache(4 * len(self._runs))(self._profile)  # type: ignore[method-assign]
        self._by_costs: dict[tuple, Figures] = {}
        self._slopes = cache(self._slopes)  # type: ignore[method-assign]

    @property
    def sites(self) -> list[str]:
        return list(dict.fromkeys(run.site for run in self._runs))

    def fitted(self, without_site: str = "") -> Fitted:
        """Slopes are costly, so each run's are measured once, whichever site is left out."""
        runs = [run for run in self._runs if run.site != without_site]
        priors, slopes = np.zeros(len(self._spreads)), np.vstack(list(map(self._slopes, runs)))
        base = self._start.without(without_site)
        misfits = partial(self._misfits, runs, base)
        problem = Problem(misfits, priors, np.eye(len(priors)), _PROBE, _weights(runs))
        return self._fitted_at(base, problem.descend(priors, misfits(priors), slopes)[0])

    def _slopes(self, run: PublicRun) -> NDArray:
        """At the priors."""
        probes = _SLOPE_SPREADS * np.eye(len(self._spreads))
        misfits = partial(self._misfits, [run], self._start)
        changes = [misfits(probe) - misfits(-probe) for probe in probes]
        return np.column_stack(changes) / (2 * _SLOPE_SPREADS)

    def _fitted_at(self, base: Fitted, point: NDArray) -> Fitted:
        ratios = iter(np.exp(point * self._spreads))
        values = {n: float(f"{prior * next(ratios):.3g}") for n, prior in self._priors.items()}
        factors = {
            gpu: GpuFactors(bandwidth=round(next(ratios), 3), flops=round(next(ratios), 3))
            for gpu in self._gpus
        }
        return Fitted(overheads=base.overheads.model_copy(update=values), gpus=base.gpus | factors)

    def _misfits(self, runs: list[PublicRun], base: Fitted, point: NDArray) -> NDArray:
        constants = self._fitted_at(base, point)
        errors = [run.log_errors(self._figures(run, constants)) for run in runs]
        return np.nan_to_num(np.divide(errors, _TOLERANCES)).ravel()

    def _figures(self, run: PublicRun, constants: Fitted) -> Figures:
        names = (gpu.name for gpu in run.server.gpu.lineage if gpu.name in constants.gpus)
        factors = tuple((name, constants.gpus[name]) for name in names)
        profile = self._profile(run.server, constants.overheads, factors)
        draft_ms = profile.speculation and profile.speculation.draft_token_ms
        key = (run, hash((profile.step, profile.load, profile.physics, draft_ms)))
        if key not in self._by_costs:  # most constants leave most runs as they were
            self._by_costs[key] = run.simulate_on(run.with_room(profile))
        if run.baseline is None:
            return self._by_costs[key]
        return Figures(*np.divide(self._by_costs[key], self._figures(run.baseline, constants)))

    def _profile(self, server: Server, overheads: Overheads, factors: tuple) -> Profile:
        changes = {"overheads": overheads, "gpus": dict(factors)}
        return profile_of(server, self._start.model_copy(update=changes))


def _weights(runs: list[PublicRun]) -> NDArray:
    """Of each figure of each run."""
    is_known, counts = np.isfinite([run.measured for run in runs]), Counter(r.site for r in runs)
    shares = np.array([_SITE_WEIGHTS.get(run.site, 1) / counts[run.site] for run in runs])
    shares *= _FIGURES_PER_SITE / is_known.sum(axis=1).clip(1)
    return (shares[:, None] * is_known).ravel()


def _is_telling(run: PublicRun) -> bool:
    """Runs with short outputs show the API server, and NVIDIA's have a weight of their own."""
    return run.caveat in ("", "short outputs") or run.site == "nvidia"


def _thinned(runs: list[PublicRun]) -> list[PublicRun]:
    kept = []
    for site in dict.fromkeys(run.site for run in runs):
        own = [run for run in runs if run.site == site]
        order = np.random.default_rng(0).permutation(len(own))
        most = round(_SITE_WEIGHTS.get(site, 1) * _RUNS_PER_WEIGHT)
        most = _MOST_OF_THE_PAPER if site == "paper" else most
        kept += [own[place] for place in sorted(order[:most])]
    return kept
