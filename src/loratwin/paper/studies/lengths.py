"""How wrong the paper's eight features are when lengths or burstiness change."""

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import KFold

from loratwin.core.profile import Profile
from loratwin.core.search.criteria import Rerun
from loratwin.core.search.optimum import best_cell
from loratwin.core.twin import ServerConfig, simulate
from loratwin.core.workload import Scenario
from loratwin.paper.learn.features import FEATURES, features_of
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.study import Context, Finding

_ADDED = ["mean_prompt_tokens", "mean_output_tokens", "gap_cv"]
# What each forest is trained on, what it is tested on, and its features.
CASES: dict[str, tuple[str, str, list[str]]] = {
    "Nothing changes": ("usual", "usual", list(FEATURES)),
    "Burstiness changes": ("usual", "bursty", list(FEATURES)),
    "Lengths change": ("usual", "lengths", list(FEATURES)),
    "Both change": ("usual", "both", list(FEATURES)),
    "Both, retrained on 8 features": ("both", "both", list(FEATURES)),
    "Both, retrained on 11": ("both", "both", [*FEATURES, *_ADDED]),
}
_ERRORS = {
    "adapters": "Error in N (%)",
    "slots": "Error in G (%)",
    "total_tok_s": "Error in throughput (%)",
}
_HEADINGS, _TARGETS = {"case": "Traffic", **_ERRORS}, list(_ERRORS)


def run(context: Context) -> Finding:
    scenarios = study.sampled_scenarios(5 * context.scenarios)
    labels = {
        kind: _labels(context, scenarios, kind) for kind in ("usual", "bursty", "lengths", "both")
    }
    runs = pd.DataFrame(
        {"case": case, "seed": seed} | _errors_pct(labels[trained], labels[tested], features, seed)
        for case, (trained, tested, features) in CASES.items()
        for seed in context.seeds
    )
    table = study.with_intervals(runs, ["case"], _TARGETS)
    figure = plots.bar_panels(runs, _ERRORS, "case", None, 2.6)
    provenance = (
        f"{simulated(context.llama, 'Labels are simulated')} {len(scenarios)} of the paper's "
        "scenarios, with mean prompts of 50 to 400 tokens, outputs of 50 to 600, and gaps whose "
        "coefficient of variation is 1 to 6. Errors are a forest's MAPE in 5 folds, over feasible "
        f"scenarios; a seed draws the folds and the forest. {context.seeds_note()}"
    )
    return Finding(figure, runs, table, provenance, _HEADINGS)


def _labels(context: Context, scenarios: list[Scenario], kind: str) -> pd.DataFrame:
    usual, rows = context.llama.request_lengths, []
    draws = np.random.default_rng(0).uniform(0, 1, (len(scenarios), 3))
    drawn = np.array([50, 50, 1]) * np.array([8, 12, 6]) ** draws
    for scenario, (prompt, output, gap_cv) in zip(scenarios, drawn.tolist(), strict=True):
        if kind in ("usual", "bursty"):
            prompt, output = usual.mean_prompt_tokens, usual.mean_output_tokens
        added = dict(zip(_ADDED, (prompt, output, gap_cv if kind[0] == "b" else 1), strict=True))
        profile = context.llama.with_changes(
            request_lengths={key: added[key] for key in _ADDED[:2]}
        )
        label = _label(profile, scenario, added["gap_cv"], context.duration_s, context.seeds[0])
        rows.append(dict(zip(FEATURES, features_of(scenario), strict=True)) | added | label)
    return pd.DataFrame(rows)


def _label(
    profile: Profile, scenario: Scenario, gap_cv: float, duration_s: float, seed: int
) -> dict:
    workloads: dict = {}

    def reruns(adapters: int, slots: int) -> Rerun:
        if adapters not in workloads:
            workload = scenario.workload(adapters, profile.lengths, duration_s, seed, gap_cv)
            workloads[adapters] = workload if gap_cv == 1 else workload.to_replay()
        server = ServerConfig(slots, cold_start=False)
        return lambda load, seed_offset: simulate(profile, workloads[adapters], server)

    cell = best_cell(profile, scenario, duration_s=duration_s, seed=seed, reruns=reruns)
    if cell is None:
        return {}
    return dict(zip(_TARGETS, (cell.adapters, cell.slots, cell.outcome.total_tok_s), strict=True))


def _errors_pct(
    trained: pd.DataFrame, tested: pd.DataFrame, features: list[str], seed: int
) -> dict:
    errors = []
    for train_rows, test_rows in KFold(5, shuffle=True, random_state=seed).split(trained):
        train, test = trained.iloc[train_rows].dropna(), tested.iloc[test_rows].dropna()
        forest = ExtraTreesRegressor(40, random_state=seed)
        forest.fit(np.log(train[features] + 1e-3), np.log(train[_TARGETS]))
        predicted = np.exp(forest.predict(np.log(test[features] + 1e-3)))
        errors.append(100 * (predicted / test[_TARGETS] - 1).abs())
    return pd.concat(errors).mean().to_dict()
