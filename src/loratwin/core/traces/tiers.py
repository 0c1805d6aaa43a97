"""The tier that a table gives each adapter, such as `paid`. Letter case does not matter."""

import unicodedata

import numpy as np
from numpy.typing import NDArray

from loratwin.core.traces.columns import Rows, require_plain_names

_MOST_TIERS = 1000


def tier_name(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip(" \t.,;").casefold()


def read_tiers(
    rows: Rows, is_kept: NDArray, adapter: NDArray, names: tuple[str, ...]
) -> dict[str, frozenset[str]]:
    """All that each adapter's rows have. The base model's are under the empty name."""
    if "tier" not in rows:
        return {}
    require_plain_names(column := rows["tier"].where(is_kept))
    if (found := column.codes(_MOST_TIERS)) is None:
        raise column.refuse_cell(0, f", one of over {_MOST_TIERS:,} tiers. Give --columns tier=-.")
    codes, texts = found
    tiers: dict[str, frozenset[str]] = {}
    for pair in np.unique((adapter + 1) * len(texts) + codes).tolist():
        name, tier = ("", *names)[pair // len(texts)], tier_name(texts[pair % len(texts)])
        if tier:
            tiers[name] = tiers.get(name, frozenset()) | {tier}
    return tiers
