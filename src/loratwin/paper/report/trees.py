"""fig8: the compressed tree as a picture and as rules, and its error against its size."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.colors import to_rgba
from matplotlib.ticker import NullLocator, ScalarFormatter

from loratwin.core.profile import Profile
from loratwin.core.profile.memory import SLOT_RANKS
from loratwin.core.storage.files import write_text
from loratwin.core.theme import GREY, PALETTE, new_figure, save_figure
from loratwin.paper.learn.features import NAMES
from loratwin.paper.learn.model import Cells, Model
from loratwin.paper.learn.tree import Leaf, Node, depth, leaves, rules
from loratwin.paper.report.provenance import simulated

_ROW_IN = 0.19
# Across the page, as shares of its width: the splits, then a column for each figure of a leaf.
_SPLITS_WIDTH = 0.72
_COLUMNS = {"Adapters": 0.785, "Slots": 0.84, "Tokens/s": 0.915, "Scenarios": 0.995}
_TEXT_PT = 6.5


def draw_tree(model: Model, profile: Profile, path: str | Path) -> None:
    """Left to right, with the leaves lined up as the rows of a table."""
    tree = _tree_of(model)
    found = [leaf for _, leaf in leaves(tree)]
    figure, (axes,) = new_figure(height_in=0.6 + _ROW_IN * len(found))
    axes.set(xlim=(0, 1), ylim=(len(found) - 0.4, -1.4))
    axes.set_axis_off()
    axes.set_title("The compressed tree: go up where the condition holds, and down where not")
    for heading, x in _COLUMNS.items():
        axes.text(x, -1, heading, size=_TEXT_PT, weight="bold", ha="right", va="center")
    _draw_splits(axes, tree, 0, _SPLITS_WIDTH / (depth(tree) + 0.25), 0)
    for row, leaf in enumerate(found):
        _draw_leaf(axes, leaf, row, model.grid.adapters[-1])
    data = pd.DataFrame([leaf.model_dump() for leaf in found]).assign(rule=rules(tree))
    save_figure(figure, data, path, _note(model, profile))


def write_rules(model: Model, profile: Profile, path: str | Path) -> None:
    numbered = (f"{number}. {rule}" for number, rule in enumerate(rules(_tree_of(model)), 1))
    lines = [f"# Rules for {model.profile_name}", "", _note(model, profile), "", *numbered, ""]
    write_text(path, "\n".join(lines))


def draw_tree_sizes(
    sizes: pd.DataFrame, forest: pd.Series, profile: Profile, path: str | Path
) -> None:
    """`sizes` and `forest` hold cross-validated errors, as `learn.train` gives them."""
    panels = {
        "adapters_mape_pct": "Adapters, MAPE (%)",
        "slots_mape_pct": "Slots, MAPE (%)",
        "total_tok_s_mape_pct": "Throughput, MAPE (%)",
        "regret_pct": "Regret (% of throughput)",
    }
    figure, grid = new_figure(1, len(panels), height_in=2.3, sharex=True)
    chosen_leaves = sizes.loc[sizes["chosen"], "leaves"].item()
    for axes, (column, label) in zip(grid, panels.items(), strict=True):
        axes.plot(sizes["leaves"], sizes[column], color=PALETTE[0], label="One tree")
        axes.axhline(forest[column], color=PALETTE[1], linestyle="--", label="Forest")
        axes.axvline(chosen_leaves, color=GREY, linestyle=":", label="The tree of fig8")
        axes.set_xscale("log", base=2)
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
        axes.set_xticks([2**power for power in range(int(sizes["leaves"].max()).bit_length())])
        axes.set_yscale("symlog", linthresh=1, linscale=0.3, subs=range(2, 10))  # an error may be 0
        axes.yaxis.set_major_formatter(ScalarFormatter())
        axes.set(xlabel="Leaves", ylabel=label, ylim=(0, None))
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    note = (
        f"{simulated(profile, 'Cross-validated on labels simulated')} Regret is the share of the "
        "label's adapters left unserved; too many adapters count as 50%. Nothing is measured."
    )
    data = sizes.assign(**{f"forest_{column}": forest[column] for column in panels})
    save_figure(figure, data, path, note)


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


def _tree_of(model: Model) -> Node:
    assert model.tree is not None, f"a {model.family} model has no compressed tree"
    return model.tree


def _note(model: Model, profile: Profile) -> str:
    max_rank = model.training_range["max_rank"][1]
    return (
        f"{simulated(profile, 'Compressed from a forest trained on labels simulated')} "
        "Nothing is measured. Rates are requests a second to one adapter. "
        f"{memory_rule(_tree_of(model), model.grid, profile, max_rank)}"
    ).strip()


def _draw_splits(axes: Any, node: Node, x: float, step: float, row: int) -> tuple[float, int]:
    """Draw from `x` rightwards and from `row` down. Returns the node's height and the next row."""
    line = {"color": GREY, "linewidth": 0.6, "solid_capstyle": "projecting", "zorder": 1}
    if isinstance(node, Leaf):
        axes.plot([x, _SPLITS_WIDTH], [row, row], **line)
        return row, row + 1
    fork = x + step * (0.6 if x == 0 else 1)
    top, row = _draw_splits(axes, node.at_most, fork, step, row)
    bottom, row = _draw_splits(axes, node.above, fork, step, row)
    y = (top + bottom) / 2
    axes.plot([fork, fork], [top, bottom], **line)
    if x:
        axes.plot([x, fork], [y, y], **line)
    box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": GREY, "linewidth": 0.5}
    text = f"{NAMES[node.feature]} ≤ {node.threshold:.10g}"
    axes.text(fork, y, text, size=_TEXT_PT - 0.5, ha="center", va="center", bbox=box)
    return y, row


def _draw_leaf(axes: Any, leaf: Leaf, row: int, most_adapters: int) -> None:
    if leaf.adapters:
        shade = to_rgba(PALETTE[0], 0.06 + 0.4 * leaf.adapters / most_adapters)
        cells = [f"{figure:,.0f}" for figure in (leaf.adapters, leaf.slots, leaf.total_tok_s)]
    else:
        shade, cells = to_rgba(PALETTE[1], 0.3), ["", "", "every cell starves"]
    axes.barh(row, 1 - _SPLITS_WIDTH, 0.86, _SPLITS_WIDTH, color=shade, linewidth=0)
    for text, x in zip([*cells, str(leaf.scenarios)], _COLUMNS.values(), strict=True):
        axes.text(x, row, text, size=_TEXT_PT, ha="right", va="center_baseline")
