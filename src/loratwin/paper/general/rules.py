"""The general tree as rules that a person can follow."""

import math
from collections.abc import Iterator

from loratwin.paper.general.formula import Features
from loratwin.paper.general.models import Trained
from loratwin.paper.learn.tree import Interval
from loratwin.paper.learn.tree_rules import bounds_in_words

# Each feature's name in a rule, and its definition.
WORDS = {
    "has_latency_target": ("criterion", "A latency target, or the paper's rule of 90% served"),
    "load": ("load", "The traffic over what the GPU would carry if no request waited for a slot"),
    "busy_adapters": ("busy adapters", "The mean number of adapters that have a request open"),
    "busy_per_slot": ("busy adapters per slot", "The busy adapters over the slots"),
    "slots_per_adapter": ("slots per adapter", "G over N"),
    "slots_kv_share": ("slots' share of the cache", "The share of the KV cache that slots take"),
    "requests_kv_share": ("cache use", "The share of what they leave that running requests hold"),
    "sequences_share": ("batch fill", "The running requests over `--max-num-seqs`"),
    "running": ("batch", "The mean number of running requests"),
    "slowdown": ("slowdown", "A step's time over that of a step with one request"),
    "tpot_use": ("TPOT use", "A step's time over the TPOT target; 0 without one"),
    "ttft_use": ("TTFT use", "The longest prompt's prefill over the TTFT target; 0 without"),
    "stay": ("stay", "A request's time over the TTFT target, or else over the run's length"),
    "prefill_share": ("prefill share", "The share of the GPU's time that prompts take"),
    "loading_share": ("loading share", "The share of its time that loading adapters takes"),
    "batch_swing": ("batch swing", "The standard deviation of the batch over its mean"),
    "gap_cv": ("burstiness", "The standard deviation of an adapter's gaps over their mean"),
    "skew": ("skew", "The highest rate of an adapter over the mean rate"),
    "cached_share": ("cached share", "The share of the prompt tokens found in the prefix cache"),
}
_OPENING = """# How many adapters fit, on any GPU

The rules were learned from simulations of estimated profiles. For each number of slots that you
consider, work out the formula's adapters and the figures below, as docs/general.md shows. Exactly
one rule then applies. Choose the slots that carry the most.
"""


def rules_page(trained: Trained) -> str:
    rules = list(_leaves(trained, 0, {}))
    used = [name for name in Features._fields if any(name in box for box, _ in rules)]
    lines = [_OPENING]
    for number, (box, share) in enumerate(rules, 1):
        conditions = ", and ".join(_condition(name, box[name]) for name in used if name in box)
        opening = f"If {conditions}" if conditions else "Always"
        lines.append(f"{number}. {opening}: serve {share:.0%} of the formula's adapters.")
    lines += ["", "| Figure | Field of `Features` | Meaning |", "|---|---|---|"]
    lines += [f"| {WORDS[name][0]} | `{name}` | {WORDS[name][1]} |" for name in used]
    return "\n".join([*lines, ""])


def _leaves(
    trained: Trained, node: int, box: dict[str, Interval]
) -> Iterator[tuple[dict[str, Interval], float]]:
    tree = trained.tree.tree_
    if tree.children_left[node] < 0:
        yield box, math.exp(tree.value[node].item() - trained.tree_margin)
        return
    name, threshold = Features._fields[tree.feature[node]], float(f"{tree.threshold[node]:.3g}")
    known = box.get(name, Interval())
    yield from _leaves(
        trained, tree.children_left[node], box | {name: known._replace(at_most=threshold)}
    )
    yield from _leaves(
        trained, tree.children_right[node], box | {name: known._replace(above=threshold)}
    )


def _condition(name: str, interval: Interval) -> str:
    if name == "has_latency_target":
        return f"you have {'a' if interval.above > 0 else 'no'} latency target"
    return f"`{WORDS[name][0]}` is {bounds_in_words(interval)}"
