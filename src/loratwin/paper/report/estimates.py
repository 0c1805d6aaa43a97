"""`table_estimates`, `table_verdicts` and their figure: estimates against others' real runs."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from loratwin.core.estimate.constants import Constants
from loratwin.core.theme import GREY, PALETTE, new_figure, save_figure
from loratwin.measure.fit_estimates.public_runs import TEST, PublicRun
from loratwin.measure.fit_estimates.scores import (
    ERRORS,
    KINDS,
    score_runs,
    score_verdicts,
    site_errors,
    verdict_counts,
    without_offered_throughput,
)
from loratwin.measure.fit_estimates.sites import SITES
from loratwin.measure.fit_estimates.startups import memory_error, score_startups, startup_summary
from loratwin.paper.report.tables import save_table

_NAMES = {site: name for site, (name, _) in SITES.items()} | {"all": "All"}
_BASIS = "Simulated on estimated profiles, against runs that their sources measured."
_LEFT_OUT = f"{_BASIS} Each site is left out of its own fit."
_FIGURES = {
    "tpot_pct": "TPOT (%)",
    "throughput_pct": "Throughput (%)",
    "ttft_pct": "TTFT (%)",
    "tail_ttft_pct": "Tail TTFT (%)",
}
_VERDICTS = {
    "site": "Site",
    "misses": "Real misses",
    "passed": "Passed",
    "passed_as_estimated": "Passed without the margin",
    "passes": "Real passes",
    "withheld": "Withheld",
    "withheld_as_estimated": "Withheld without the margin",
}
_FAMILIES = {
    "dense": "",
    "experts": ", experts",
    "hybrid": ", hybrids",
    "latent": ", latent attention",
    "speculation": ", gain from speculation",
}
_SHOWN_PCT = 60


def write_site_errors(
    constants: Constants, folder: Path, scores: pd.DataFrame | None = None
) -> None:
    """From `scores` of the runs themselves, or else as the constants hold them."""
    errors = constants.errors if scores is None else site_errors(scores)
    table = pd.DataFrame(map(dict, errors)).drop(columns="gpu_types")
    table = table.assign(name=_row_names(table)).sort_values(
        "has_lora", ascending=False, kind="stable"
    )
    stored = " They were stored when the constants were fitted." * (scores is None)
    caption = (
        f"Median signed errors: simulated over measured, less one. {_LEFT_OUT}{stored} The null "
        f"model takes TPOT to be the time to read the weights. {constants.memory_error}"
    )
    headings = {
        "name": "Site",
        "runs": "Runs",
        **_FIGURES,
        "null_tpot_pct": "Null model's TPOT (%)",
    }
    save_table(table, folder / "table_estimates", caption, headings)
    # The figure's data is the summary, since the runs' own figures belong to their sources.
    marks = "Each mark is a site's median" if scores is None else "Dots are runs, and bars medians"
    note = f"{_LEFT_OUT} {marks}; those beyond ±{_SHOWN_PCT}% stand at the edge. Throughput "
    note += "leaves out open loops that keep up."
    save_figure(_figure(scores, table), table, folder / "estimates", note)


def write_estimates(
    runs: list[PublicRun], runs_folder: Path, constants: Constants, folder: Path
) -> None:
    scores = score_runs([run for run in runs if not run.caveat], constants.without)
    print("Server starts:", startup_summary(score_startups(runs_folder, constants)))
    write_site_errors(
        constants.model_copy(update={"memory_error": memory_error(runs_folder, constants)}),
        folder,
        scores,
    )
    counts = verdict_counts(score_verdicts(runs, constants)).rename(index=_NAMES)
    caption = f"Verdicts on open-loop runs, at the default target. {_LEFT_OUT}"
    save_table(counts.reset_index(names="site"), folder / "table_verdicts", caption, _VERDICTS)

    tests = [run for run in runs if run.split == TEST and not run.caveat]
    both = {
        "its site's other runs": score_runs(tests, lambda site: constants),
        "none of its site": scores[scores.split == TEST],
    }
    means = pd.concat({k: _mean_errors(each) for k, each in both.items()}, names=["fitted_on"])
    caption = f"Mean absolute errors on the test rows, which no fit sees. {_BASIS}"
    headings = {"name": "Site", "fitted_on": "Fitted on", "runs": "Runs", **_FIGURES}
    save_table(means.reset_index(), folder / "table_test_rows", caption, headings)


def _row_names(table: pd.DataFrame) -> pd.Series:
    is_mixed = table.groupby("site").has_lora.transform("nunique") > 1
    kinds = table.family.map(_FAMILIES)
    return table.site.map(_NAMES) + kinds.mask(is_mixed & ~table.has_lora, ", LoRA off")


def _mean_errors(scores: pd.DataFrame) -> pd.DataFrame:
    groups = scores[list(ERRORS.values())].abs().groupby(_row_names(scores).rename("name"))
    return groups.mean().assign(runs=groups.size())


def _figure(scores: pd.DataFrame | None, table: pd.DataFrame) -> Figure:
    figure, axes = new_figure(1, 3, 6.6, sharey=True)
    rows = table.assign(row=range(len(table)))
    runs, dots = rows, dict[str, Any](s=30, linewidths=0)
    if scores is not None:
        runs = without_offered_throughput(scores).merge(rows[[*KINDS, "row"]], on=KINDS)
        dots |= {"s": 7, "alpha": 0.4}
    for axis, (column, label) in zip(axes, _FIGURES.items(), strict=False):
        axis.axvspan(-10, 10, color="#EEEEEE", zorder=0)
        axis.axvline(0, color=GREY, linewidth=0.6)
        for has_lora, name in ((True, "With adapters"), (False, "Without")):
            own, colour = runs[runs.has_lora == has_lora], PALETTE[has_lora]
            shown_pct = own[column].clip(-_SHOWN_PCT, _SHOWN_PCT)
            axis.scatter(shown_pct, own.row, color=colour, label=name, **dots)
        if scores is not None:
            axis.scatter(rows[column], rows.row, 70, "black", marker="|", linewidths=1.4)
        axis.set(xlabel=f"Error in {label}".replace("Thr", "thr"))
        axis.set(xlim=(-_SHOWN_PCT - 3, _SHOWN_PCT + 3))
    axes[0].set(yticks=rows.row, yticklabels=rows.name, ylim=(len(rows) - 0.4, -0.6))
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, markerscale=1.5)
    return figure
