"""How few runs a profile needs, and whether one model's profile predicts another's."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd

from loratwin.core.estimate.architecture import Architecture
from loratwin.core.estimate.gpus import gpu_with_memory
from loratwin.core.profile import Profile
from loratwin.measure import Measurements
from loratwin.measure.calibrate import held_out_errors, regression, validate
from loratwin.measure.calibrate.calibration import fit_profile
from loratwin.measure.live import ProfilingSettings, Start, plan_starts
from loratwin.paper.report.provenance import measured
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.memory_estimate import estimated_for_memory
from loratwin.paper.studies.study import Context, Finding, short_name

RUN_COUNTS = (2, 4, 8)
SCALED = "The other model's, scaled"
_ERRORS = {
    "throughput_pct": "Throughput error (%)",
    "tpot_pct": "TPOT error (%)",
    "ttft_pct": "Median TTFT error (%)",
}
_HEADINGS = {"model": "Predicting", "source": "Profile", **_ERRORS}


def run(context: Context) -> Finding:
    rows = []
    for (profile, measurements), (other, _) in permutations(context.measured()):
        name, scaled = {"model": short_name(profile)}, scaled_profile(other, profile)
        for seed in context.seeds:
            trials = _profiles_from_fewer(profile, measurements, seed) | {SCALED: scaled}
            rows += [
                name | {"source": source, "seed": seed} | _against_real(each, measurements, seed)
                for source, each in trials.items()
            ]
    runs = pd.DataFrame(rows)[["seed", *_HEADINGS]]
    table = study.with_intervals(runs, ["model", "source"], _HEADINGS)
    figure = plots.bar_panels(runs, _ERRORS, "source", "model", 1.3 + 0.32 * runs.source.nunique())
    provenance = (
        f"{measured(context.llama, 'Errors are on the clean test runs, measured')} A seed draws "
        "which timed runs are fitted on, and the twin's requests; every fit has all the "
        f"micro-benchmarks. {context.seeds_note(3600)}"
    )
    return Finding(figure, runs, table, provenance, _HEADINGS)


def scaled_profile(known: Profile, wanted: Profile) -> Profile:
    """`known`'s costs, scaled to `wanted`'s shape. Of `wanted` it takes no fitted cost."""
    lora = _adapter_values(wanted) / _adapter_values(known)
    step = known.step.scaled(known.model, wanted.model, lora).model_dump()
    load = {name: cost * (lora if name[:3] in ("cpu", "dis") else 1) for name, cost in known.load}
    memory = estimated_for_memory(wanted, wanted.engine.max_sequences).memory
    return wanted.with_changes(step=step, load=load, memory=dict(memory))


def _adapter_values(profile: Profile) -> int:
    return sum(
        each.layers * each.lora_values for each in Architecture.dense(profile.model).linears()
    )


def _profiles_from_fewer(
    full: Profile, measurements: Measurements, seed: int
) -> dict[str, Profile]:
    usable = measurements.runs.query("split == 'fit' and status == 'ok' and not client_behind")
    step = regression.fit_steps(measurements.steps, full.engine.graph_tokens)
    load = regression.fit_loads(measurements.loads)
    profiles = {"Micro-benchmarks alone": full.model_copy(update={"step": step, "load": load})}
    for count in RUN_COUNTS:
        fewer = replace(measurements, runs=usable.sample(count, random_state=seed))
        profiles[f"With {count} timed runs"] = fit_profile(fewer)
    gpu = gpu_with_memory(full.device_memory_gib)  # the smaller plan leans on the estimate
    smaller = fit_profile(_as_in_three_starts(measurements, usable, seed), gpu)
    return profiles | {"Three starts, three timed runs": smaller, "With all timed runs": full}


def _as_in_three_starts(measurements: Measurements, runs: pd.DataFrame, seed: int) -> Measurements:
    """What the standard GPU plan would have measured, from the starts most like its own.

    Of each start's runs, the seed draws as many as the plan fits on. The steps are all kept: the
    paper timed them at only three or four numbers of slots.
    """
    starts = plan_starts(ProfilingSettings())
    started = measurements.capacity.dropna(subset="kv_tokens")

    def nearest(table: pd.DataFrame, start: Start) -> pd.DataFrame:
        sizes = np.log1p(table[["slots", "max_rank"]]) - np.log1p([start.slots, start.max_rank])
        distance = sizes.abs().sum(axis=1)
        return table[distance == distance.min()]

    counts = [sum(run.split == "fit" for run in start.runs) for start in starts]
    drawn = (
        nearest(runs, start).sample(frac=1, random_state=seed).head(count)
        for start, count in zip(starts, counts, strict=True)
    )
    capacity = pd.concat(nearest(started, start) for start in starts)
    return replace(measurements, capacity=capacity, runs=pd.concat(drawn))


def _against_real(profile: Profile, measurements: Measurements, seed: int) -> dict[str, float]:
    clean = measurements.runs.query("status != 'no_memory' and not (client_behind or queue_full)")
    return held_out_errors(validate(profile, replace(measurements, runs=clean), ("test",), seed))
