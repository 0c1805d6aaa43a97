"""From one testbed's labels to its models on the paper's features, and their errors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.workload import Scenario
from loratwin.paper.learn.compress import assemble, cuts_of
from loratwin.paper.learn.examples import NULL_MODEL, TARGETS, Examples, errors_pct, null_answer
from loratwin.paper.learn.families import FAMILIES, Family, fit
from loratwin.paper.learn.model import Cells, Model, Regressor, Regressors, answers
from loratwin.paper.learn.tree import Node, depth, leaves

# Leaves before equal siblings merge.
TREE_SIZES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 28, 32, 40, 48, 64)
# The tree is the smallest whose cross-validated regret is this near to the lowest.
REGRET_SLACK_PCT = 0.1
# With fewer feasible scenarios than these, a model is a constant, or keeps its default settings.
MIN_TO_FIT, MIN_TO_TUNE = 6, 20

REPEATED = ("forest", "tree")
Settings = dict[str, dict[str, Any]]  # by target


class Trained(NamedTuple):
    models: dict[str, Model]  # by family, with the compressed tree as "tree"
    cross_validation: pd.DataFrame  # a row for each model
    tree_sizes: pd.DataFrame  # a row for each size of tree
    settings: dict[str, Settings]
    # For each seed, the tree and the forest again, with other folds and the same settings.
    repeats: list[tuple[Model, dict]]


def train(
    labels: pd.DataFrame,
    profile: Profile,
    grid: Cells,
    held_out: Collection[Scenario] = (),
    families: Sequence[str] = tuple(FAMILIES),
    folds: int = 5,
    seed: int = 0,
    seeds: int = 1,
) -> Trained:
    """Tune, fit and cross-validate `families`. The forest among them also gives the tree."""
    examples = Examples.of(labels).without(held_out)
    if len(examples) < 2:
        raise InputError(
            f"Training needs at least 2 scenarios besides the test ones, and has {len(examples)}. "
            "Sweep more rates or ranks."
        )
    trainer = _Trainer(examples, profile, grid, folds, seed)
    settings = {name: trainer.tune(FAMILIES[name]) for name in families}
    fitted = {name: trainer.fit_family(FAMILIES[name], settings[name]) for name in families}
    tree_sizes = pd.DataFrame()
    if "forest" in fitted:
        fitted["tree"], tree_sizes = trainer.compress(fitted["forest"])
    rows = [
        {"model": name, "scenarios": len(examples)} | trainer.cross_validate(models)
        for name, models in fitted.items()
    ]
    repeats: list[tuple[Model, dict]] = [
        (fitted[name][-1], row) for name, row in zip(fitted, rows, strict=True) if name in REPEATED
    ]
    for other in range(seed + 1, seed + seeds) if repeats else ():
        again = _Trainer(examples, profile, grid, folds, other)
        forests = again.fit_family(FAMILIES["forest"], settings["forest"])
        repeats += [
            (each[-1], again.cross_validate(each)) for each in (forests, again.compress(forests)[0])
        ]
    usual = [null_answer(examples)] * len(examples)
    rows.append({"model": NULL_MODEL, "scenarios": len(examples)} | errors_pct(examples, usual))
    whole = {name: models[-1] for name, models in fitted.items()}
    return Trained(whole, pd.DataFrame(rows), tree_sizes, settings, repeats)


@dataclass
class _Trainer:
    """Works on lists of models: one fitted without each fold, then one fitted on everything."""

    examples: Examples
    profile: Profile
    grid: Cells
    fold_count: int
    seed: int

    def __post_init__(self) -> None:
        folds = self.examples.folds(self.fold_count, self.seed)
        self.rows_of_folds = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
        self.parts = [self.examples.where(folds != fold) for fold in np.unique(folds)]
        self.parts.append(self.examples)
        # One small tree, which every family shares: the paper has no label for "no cell serves".
        forest = FAMILIES["forest"]
        tree = forest.estimator(self.seed, n_estimators=1, max_depth=4, bootstrap=False)
        self.feasibility = [
            forest.export(fit(tree, part.features, part.feasible.astype(float)))
            for part in self.parts
        ]

    def tune(self, family: Family) -> Settings:
        feasible = self.examples.where(self.examples.feasible)
        settings: Settings = {target: {} for target in TARGETS}
        if len(feasible) < MIN_TO_TUNE:
            return settings
        count = min(self.fold_count, family.max_tuning_folds or self.fold_count)
        folds = feasible.folds(count, self.seed)
        for target, values in _targets(family, feasible).items():
            if all(_can_fit(values[folds != fold]) for fold in np.unique(folds)):
                settings[target] = family.tune(feasible.features, values, folds, self.seed)
        return settings

    def fit_family(self, family: Family, settings: Settings) -> list[Model]:
        fitted = []
        for part, feasibility in zip(self.parts, self.feasibility, strict=True):
            feasible, by_target = part.where(part.feasible), dict[str, Any]()
            for target, values in _targets(family, feasible).items():
                if _can_fit(values):
                    estimator = family.estimator(
                        self.seed, **settings[target] | family.after_tuning
                    )
                    by_target[target] = family.export(fit(estimator, feasible.features, values))
                else:
                    by_target[target] = Regressor(constant=values.mean() if len(values) else 0.0)
            fitted.append(
                Regressors(log_targets=family.log_targets, feasible=feasibility, **by_target)
            )
        candidates = [
            [
                self._model(family.name, regressors.model_copy(update={"round_up_at": share}))
                for regressors in fitted
            ]
            for share in family.round_up_at
        ]
        return min(candidates, key=lambda models: self.cross_validate(models)["regret_pct"])

    def compress(self, forests: list[Model]) -> tuple[list[Model], pd.DataFrame]:
        lessons = [
            Examples.answered(part.scenarios, answers(forest, part.scenarios, self.profile))
            for forest, part in zip(forests, self.parts, strict=True)
        ]
        grown = [(cuts_of(lesson, self.grid), lesson) for lesson in lessons]
        candidates, rows = [], []
        for size in TREE_SIZES:
            trees = [assemble(cuts[: size - 1], lesson, self.grid) for cuts, lesson in grown]
            candidates.append([self._model("tree", tree=tree) for tree in trees])
            shape = {"leaves": len(list(leaves(trees[-1]))), "depth": depth(trees[-1])}
            rows.append({"grown_leaves": size} | shape | self.cross_validate(candidates[-1]))
            if all(len(cuts) < size for cuts, _ in grown):
                break
        sizes = pd.DataFrame(rows)
        chosen = (sizes["regret_pct"] <= sizes["regret_pct"].min() + REGRET_SLACK_PCT).idxmax()
        return candidates[chosen], sizes.assign(chosen=sizes.index == chosen)

    def cross_validate(self, models: list[Model]) -> dict[str, float]:
        predictions = {
            row: model.predict(self.examples.scenarios[row], self.profile)
            for model, rows in zip(models[:-1], self.rows_of_folds, strict=True)
            for row in rows
        }
        return errors_pct(self.examples, [predictions[row] for row in sorted(predictions)])

    def _model(
        self, family: str, regressors: Regressors | None = None, tree: Node | None = None
    ) -> Model:
        return Model(
            family=family,
            profile_name=self.profile.name,
            grid=self.grid,
            training_range=self.examples.feature_range,
            regressors=regressors,
            tree=tree,
        )


def _targets(family: Family, feasible: Examples) -> dict[str, NDArray]:
    scaled: Any = np.log if family.log_targets else np.asarray
    return {target: scaled(getattr(feasible, target)) for target in TARGETS}


def _can_fit(values: NDArray) -> bool:
    return len(values) >= MIN_TO_FIT and np.ptp(values) > 0
