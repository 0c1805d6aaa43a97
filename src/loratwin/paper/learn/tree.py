"""The compressed tree, its rules in words, and the proof that adapters never rise with a rate."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Discriminator, Field, Tag

from loratwin.core.storage.files import Frozen
from loratwin.paper.learn.features import (
    COLUMN,
    FEATURES,
    NAMES,
    OF_RANKS,
    RISING_WITH_RATES,
    Feature,
)

MAX_DEPTH = 6
SPLIT_FEATURES = RISING_WITH_RATES + OF_RANKS


class Leaf(Frozen):
    """Where every cell starves, adapters, slots and throughput are all 0."""

    adapters: int = Field(ge=0)
    slots: int = Field(ge=0)
    total_tok_s: float = Field(ge=0)
    scenarios: int = Field(ge=1)  # of the training set


class Split(Frozen):
    feature: Feature
    threshold: float
    at_most: "Node"
    above: "Node"


def _kind(node: Any) -> str:
    is_split = "feature" in node if isinstance(node, dict) else isinstance(node, Split)
    return "split" if is_split else "leaf"


Node = Annotated[
    Annotated[Split, Tag("split")] | Annotated[Leaf, Tag("leaf")], Discriminator(_kind)
]
Split.model_rebuild()


class Interval(NamedTuple):
    above: float = -math.inf
    at_most: float = math.inf

    def in_words(self) -> str:
        bounds = {"over": self.above, "at most": self.at_most}
        return " but ".join(f"{word} {at:.10g}" for word, at in bounds.items() if math.isfinite(at))


# The feature values that reach a node. A feature that is absent is free.
Box = dict[str, Interval]


def leaf_for(node: Node, features: Sequence[float]) -> Leaf:
    while type(node) is Split:
        node = node.at_most if features[COLUMN[node.feature]] <= node.threshold else node.above
    return node  # type: ignore[return-value]


def depth(node: Node) -> int:
    return 0 if isinstance(node, Leaf) else 1 + max(depth(node.at_most), depth(node.above))


def halves(box: Box, feature: str, threshold: float) -> tuple[Box, Box]:
    low, high = box.get(feature, Interval())
    return (
        box | {feature: Interval(low, min(high, threshold))},
        box | {feature: Interval(max(low, threshold), high)},
    )


def leaves(node: Node, box: Box | None = None) -> Iterator[tuple[Box, Leaf]]:
    """The `at_most` side comes first, so a rising rate only ever leads to a later leaf."""
    if isinstance(node, Leaf):
        yield box or {}, node
    else:
        low, high = halves(box or {}, node.feature, node.threshold)
        yield from leaves(node.at_most, low)
        yield from leaves(node.above, high)


def rates_can_rise(source: Box, target: Box) -> bool:
    """False only if no rise in the rates, at the same ranks, leads from `source` to `target`."""
    free = Interval()
    for feature, start in source.items():
        end = target.get(feature, free)
        if start.above >= end.at_most:
            return False
        if feature in OF_RANKS and end.above >= start.at_most:
            return False
    return True


def is_monotone(tree: Node) -> bool:
    """Checks every pair of leaves, so it holds for all scenarios, not just for a sample."""
    regions = list(leaves(tree))
    if any(feature not in SPLIT_FEATURES for box, _ in regions for feature in box):
        return False
    return not any(
        later.adapters > leaf.adapters and rates_can_rise(box, later_box)
        for index, (box, leaf) in enumerate(regions)
        for later_box, later in regions[index + 1 :]
    )


def rule_in_words(conditions: Sequence[str], advice: str) -> str:
    return f"If {' and '.join(conditions)}: {advice}." if conditions else f"Always: {advice}."


def rules(tree: Node) -> list[str]:
    """One for each leaf. Exactly one applies to any scenario."""
    sentences = []
    for box, leaf in leaves(tree):
        conditions = [f"the {NAMES[f]} is {box[f].in_words()}" for f in FEATURES if f in box]
        advice = (
            f"serve {leaf.adapters} adapters with {leaf.slots} slots, "
            f"for about {leaf.total_tok_s:,.0f} tokens/s"
            if leaf.adapters
            else "every cell of the grid starves"
        )
        sentences.append(rule_in_words(conditions, advice))
    return sentences
