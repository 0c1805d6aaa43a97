"""The twin beside each measured run, its errors on those held out, and what is said of them."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from loratwin.core.profile import Profile
from loratwin.core.twin import Outcome, compile_now, simulate_scenario
from loratwin.core.workload import Scenario
from loratwin.measure import Measurements
from loratwin.measure.observation import THROUGHPUT, Observation

_FIGURES = [
    "status",
    "kv_tokens",
    "total_tok_s",
    "mean_tpot_ms",
    "mean_ttft_ms",
    "p50_ttft_ms",
    "p99_ttft_ms",
]
# Which runs a row of the table keeps.
_KEPT: dict[str, Callable[[pd.DataFrame], pd.Series]] = {
    "clean": lambda runs: runs.clean,
    "starved, client kept up": lambda runs: (runs.status == "starved") & ~runs.client_behind,
    "where measured": lambda runs: runs.knee.notna(),
    "all": lambda runs: runs.status != "no_memory",
    "client kept up, and refusals": lambda runs: ~runs.client_behind | (runs.status == "no_memory"),
}
# For each error on held-out runs: its name, and the percentage above which it is poor.
_LIMITS = {
    "throughput_pct": ("throughput", 5),
    "tpot_pct": ("TPOT", 15),
    "kv_capacity_pct": ("KV capacity", 5),
    "wrong_verdict_pct": ("wrong verdicts", 20),
}
# The errors that observations from outside give: the name and the figure of each, and how the
# errors of several runs are joined.
OUTSIDE_ERRORS = {
    "throughput_pct": ("throughput", THROUGHPUT, "mean"),
    "tpot_pct": ("TPOT", "mean_tpot_ms", "mean"),
    "ttft_pct": ("mean TTFT", "mean_ttft_ms", "median"),
    "p50_ttft_pct": ("median TTFT", "p50_ttft_ms", "median"),
}


def simulate_run(profile: Profile, run: Any, seed: int = 0) -> Outcome:
    """The twin gets a run's settings, and nothing that the run measured."""
    scenario = Scenario.parse(run.rates, run.ranks)
    duration_s = 3600 if pd.isna(run.duration_s) else round(run.duration_s)
    seed += getattr(run, "seed", 0)  # so 0 replays what the client sent, where that is known
    # Timed runs are measured without a prefix cache and with their own lengths.
    if profile.engine.prefix_caching or profile.trace_lengths:
        profile = profile.with_changes(engine={"prefix_caching": False})
        profile = profile.model_copy(update={"trace_lengths": ()})
    return simulate_scenario(profile, scenario, run.adapters, run.slots, duration_s, seed)


def validate(
    profile: Profile,
    measurements: Measurements,
    splits: tuple[str, ...] = ("fit", "test"),
    seed: int = 0,
) -> pd.DataFrame:
    """The table of runs, with the twin's figures in `twin_*` columns."""
    compile_now()
    runs = measurements.runs[measurements.runs.split.isin(splits)]
    rows = []
    for run in runs.itertuples():
        start_s = time.perf_counter()
        summary = simulate_run(profile, run, seed).summary(finished_only=True)
        rows.append([*(summary[name] for name in _FIGURES), time.perf_counter() - start_s])
    twin = pd.DataFrame(rows, runs.index, [*_FIGURES, "wall_s"]).add_prefix("twin_")
    clean = (runs.status != "no_memory") & ~runs.client_behind & ~runs.queue_full
    runs = _with_null_model(runs.join(twin).assign(clean=clean), measurements.runs)
    return runs.assign(**{f"{who}knee": _knees(runs, who) for who in ("", "twin_", "null_")})


def _with_null_model(runs: pd.DataFrame, every: pd.DataFrame) -> pd.DataFrame:
    """It knows no server. All that is offered is served, and a run starves above one threshold.

    Each latency is the best constant on that side of it. Both come from the runs fitted on.
    """
    fit = every[(every.split == "fit") & (every.status != "no_memory") & ~every.client_behind]
    offered, starves = fit.offered_tok_s.to_numpy(), (fit.status == "starved").to_numpy()
    most_tok_s = min(offered, key=lambda most: ((offered > most) != starves).sum(), default=np.inf)
    latencies = fit.loc[~fit.queue_full, [name for name in _FIGURES if name.endswith("_ms")]]
    usual = latencies.groupby(fit.offered_tok_s > most_tok_s).agg(_least_wrong)
    is_over = runs.offered_tok_s > most_tok_s
    null = usual.reindex(is_over).fillna(latencies.median()).set_axis(runs.index)
    null = null.assign(total_tok_s=runs.offered_tok_s, status=np.where(is_over, "starved", "ok"))
    return runs.join(null.add_prefix("null_"))


def _least_wrong(values: pd.Series) -> float:
    """By the mean relative error. The median could be a starved run's, and 100 times too high."""
    return min(values.dropna(), key=lambda value: (value / values - 1).abs().mean(), default=np.nan)


def _knees(runs: pd.DataFrame, who: str) -> pd.Series:
    """The most adapters that do not starve, on the first run of each series that crosses over."""
    knees = pd.Series(np.nan, runs.index)
    ran = runs[(runs.status != "no_memory") & ~runs.client_behind]
    for _, series in ran.groupby(["split", "rates", "ranks", "slots"]):
        if series.status.nunique() > 1 and series.adapters.nunique() > 1:
            knees[series.index[0]] = (series.adapters * (series[f"{who}status"] == "ok")).max()
    return knees


class _Row(NamedTuple):
    key: str
    figure: str
    column: str
    runs_kept: str
    statistic: str = "mean"


ERROR_ROWS = [  # first what the null model cannot do
    _Row("starved_throughput_pct", "Throughput", "total_tok_s", "starved, client kept up"),
    _Row("tpot_pct", "Mean TPOT", "mean_tpot_ms", "clean"),
    _Row("ttft_pct", "Mean TTFT", "mean_ttft_ms", "clean", "median"),
    _Row("p50_ttft_pct", "p50 TTFT", "p50_ttft_ms", "clean", "median"),
    _Row("p99_ttft_pct", "p99 TTFT", "p99_ttft_ms", "clean", "median"),
    _Row("knee_pct", "Knee: the most adapters", "knee", "where measured", "share wrong"),
    _Row("wrong_verdict_pct", "Verdict", "status", "client kept up, and refusals", "share wrong"),
    _Row("throughput_pct", "Throughput", "total_tok_s", "clean"),
    _Row("all_throughput_pct", "Throughput", "total_tok_s", "all"),
    _Row("all_tpot_pct", "Mean TPOT", "mean_tpot_ms", "all"),
    _Row("all_ttft_pct", "Mean TTFT", "mean_ttft_ms", "all", "median"),
    _Row("kv_capacity_pct", "KV capacity", "kv_tokens", "all"),
]
# The paper's twin reports one token latency, and a mean TTFT.
_PAPERS_COLUMNS = {
    "total_tok_s": "paper_total_tok_s",
    "mean_tpot_ms": "paper_itl_ms",
    "mean_ttft_ms": "paper_ttft_ms",
}
_COLUMNS = "split figure runs_kept runs statistic error_pct null_pct paper_smape_pct paper_twin_pct"


def error_table(validation: pd.DataFrame) -> pd.DataFrame:
    """Plain percentage errors of the twin and the null model, the paper's SMAPE, and its twin's."""
    rows = [
        (split, row.figure, row.runs_kept, *_errors(runs, row))
        for split, runs in validation.groupby("split", sort=True)
        for row in ERROR_ROWS
    ]
    return pd.DataFrame(rows, columns=_COLUMNS.split()).query("runs > 0").reset_index(drop=True)


def held_out_errors(validation: pd.DataFrame) -> dict[str, float]:
    runs = validation[validation.split == "test"]
    errors = {row.key: _errors(runs, row) for row in ERROR_ROWS}
    del errors["knee_pct"]
    return {key: round(float(pct), 2) for key, (count, _, pct, *_) in errors.items() if count}


def _errors(runs: pd.DataFrame, row: _Row) -> tuple:
    kept = runs[_KEPT[row.runs_kept](runs)].dropna(subset=row.column)
    measured, twin = kept[row.column], kept[f"twin_{row.column}"]
    null = kept.get(f"null_{row.column}", pd.Series(np.nan, kept.index))
    if row.statistic == "share wrong":
        wrong_pct = [100 * (measured != each).mean() for each in (twin, null)]
        return len(kept), row.statistic, *wrong_pct, np.nan, np.nan
    twin = twin.fillna(0)  # a wrong refusal to start is a 100% error, not a gap

    def error_pct(predicted: pd.Series) -> float:
        errors = (predicted / measured - 1).abs().dropna()
        return 100 * errors.agg(row.statistic) if len(errors) else np.nan

    smape_pct = 100 * ((twin - measured).abs() / (twin + measured)).mean()
    papers = _PAPERS_COLUMNS.get(row.column)
    paper_pct = error_pct(kept[papers]) if papers else np.nan
    return len(kept), row.statistic, error_pct(twin), error_pct(null), smape_pct, paper_pct


def comparison(
    estimate: Profile, profile: Profile, observations: Sequence[Observation]
) -> pd.DataFrame:
    """A row for each figure: as measured, and as the twin gives it before and after."""
    rows = []
    for each in observations:
        before, after = each.simulated(estimate), each.simulated(profile)
        rows += [
            (each.name, each.split, name, measured, before[name], after[name])
            for name, measured in each.figures.items()
        ]
    columns = ["observation", "split", "figure", "measured", "estimated", "calibrated"]
    return pd.DataFrame(rows, columns=columns)


def errors_on_held_out(compared: pd.DataFrame, column: str = "calibrated") -> dict[str, float]:
    tests = compared[compared.split == "test"]
    errors_pct = 100 * (tests[column].fillna(0) / tests.measured - 1).abs()
    return {
        key: round(float(errors_pct[tests.figure == figure].agg(statistic)), 2)
        for key, (_, figure, statistic) in OUTSIDE_ERRORS.items()
        if (tests.figure == figure).any()
    }


def costs_text(profile: Profile) -> dict[str, str]:
    """The costs that were observed, and those that are still estimated."""
    return {
        kind: ", ".join(cost for cost, its in profile.cost_basis.items() if its == kind) or "none"
        for kind in ("observed", "estimated")
    }


def with_statement(profile: Profile) -> Profile:
    """A corrected estimate states its own errors, in place of those of like set-ups."""
    if not (profile.estimate and profile.calibrated):
        return profile
    errors = profile.held_out_errors
    stated = ", ".join(
        f"{OUTSIDE_ERRORS[k][0]} {errors[k]:.0f}%" for k in OUTSIDE_ERRORS if k in errors
    )
    sentences = [
        "This profile is an estimate that measurements of one server corrected.",
        f"Its errors on held-out runs are: {stated}."
        if stated
        else "No run was held out to check it.",
        f"These costs are still estimated: {costs_text(profile)['estimated']}.",
    ]
    basis: dict[str, object] = {
        "statement": " ".join(sentences),
        "error_pct": errors.get("tpot_pct", profile.estimate.error_pct),
        "cautions": (),
        "lora_cautions": () if profile.calibrated.max_adapters else profile.estimate.lora_cautions,
    }
    return profile.with_changes(estimate=basis)


def describe_errors(profile: Profile) -> str:
    errors = profile.held_out_errors
    if not errors.keys() & {"throughput_pct", "tpot_pct"}:
        return f"WARNING: {profile.name} is UNCHECKED: it has no clean held-out run."
    known = [
        (label, errors[key], limit) for key, (label, limit) in _LIMITS.items() if key in errors
    ]
    stated = ", ".join(f"{label} {pct:.1f}%" for label, pct, _ in known)
    text = f"Held-out errors of {profile.name}: {stated}."
    poor = [f"{label} over {limit}%" for label, pct, limit in known if pct > limit]
    if not poor:
        return text
    mend = "Measure again on an otherwise idle machine, at standard effort."
    if profile.estimate:
        mend = "Check that the flags describe the server, and that it had no other load."
    return (
        f"{text}\nWARNING: this profile is POOR ({', '.join(poor)}). Do not size a server by it. "
        + mend
    )
