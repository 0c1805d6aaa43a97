"""The compressed tree as rules that a person can follow."""

import math

from loratwin.core.profile import Profile
from loratwin.core.profile.memory import SLOT_RANKS
from loratwin.paper.learn.features import FEATURES, Feature
from loratwin.paper.learn.model import Cells
from loratwin.paper.learn.tree import Interval, Leaf, Node, leaves

NAMES: dict[Feature, str] = {
    "max_rate_per_s": "highest rate",
    "min_rate_per_s": "lowest rate",
    "mean_rate_per_s": "mean rate",
    "std_rate_per_s": "std of rates",
    "max_rank": "highest rank",
    "min_rank": "lowest rank",
    "mean_rank": "mean rank",
    "std_rank": "std of ranks",
}


def rules(tree: Node) -> list[str]:
    """One for each leaf. Exactly one applies to any scenario."""
    sentences = []
    for box, leaf in leaves(tree):
        conditions = [_condition(feature, box[feature]) for feature in FEATURES if feature in box]
        opening = f"If {' and '.join(conditions)}" if conditions else "Always"
        sentences.append(f"{opening}: {_advice(leaf)}.")
    return sentences


def memory_rule(tree: Node, grid: Cells, profile: Profile, max_rank: float) -> str:
    """Where `Model.predict` lowers a leaf's slots so that vLLM starts; empty if it never does."""
    most_slots = max(leaf.slots for _, leaf in leaves(tree))
    limits = []
    for rank in SLOT_RANKS:
        fitting = max((slots for slots in grid.slots if profile.starts(slots, rank)), default=0)
        if fitting < most_slots:
            limits.append(f"{fitting} slots if the highest rank is {rank}")
        if rank >= max_rank:
            break
    return f"To fit in memory, use at most {', or '.join(limits)}." if limits else ""


def _condition(feature: Feature, interval: Interval) -> str:
    return f"the {NAMES[feature]} is {bounds_in_words(interval)}"


def bounds_in_words(interval: Interval) -> str:
    bounds = []
    if math.isfinite(interval.above):
        bounds.append(f"over {interval.above:.10g}")
    if math.isfinite(interval.at_most):
        bounds.append(f"at most {interval.at_most:.10g}")
    return " but ".join(bounds)


def _advice(leaf: Leaf) -> str:
    if not leaf.adapters:
        return "every cell of the grid starves"
    return (
        f"serve {leaf.adapters} adapters with {leaf.slots} slots, "
        f"for about {leaf.total_tok_s:,.0f} tokens/s"
    )
