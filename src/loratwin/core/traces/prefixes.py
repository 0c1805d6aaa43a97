"""Which requests of a log begin alike, from the columns that tell."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.tables.numbers import NumberReader
from loratwin.core.tables.table import Column, is_nothing
from loratwin.core.traces.columns import Rows, layout_of
from loratwin.core.workload import Requests
from loratwin.core.workload.prefixes import prefixes_from_hashes, prefixes_from_ids
from loratwin.core.workload.requests import MAX_TOKENS

MAX_HASHES = 50_000_000
_HASH = r"""["']?[\w+/=:-]+["']?"""
_CHAIN = rf"[\[({{]?\s*({_HASH}([\s,;|]+{_HASH})*)?[\s,]*[\])}}]?"
_HASH_SIZES_TOKENS = [2**power for power in range(14)]
_FITTING_SHARE = 0.9
ROLES = ("hash_ids", "prefix_id", "prefix_tokens")


def with_logged_prefixes(
    requests: Requests, cached: NDArray | None, rows: Rows, is_kept: NDArray, numbers: NumberReader
) -> tuple[Requests, NDArray | None, list[str]]:
    """By the most exact columns that have values, with what was assumed.

    If those only say how many tokens each request shared, these counts are returned instead.
    """
    kept = {role: rows[role].where(is_kept) for role in ROLES if role in rows}
    columns = {role: column for role, column in kept.items() if not column.is_empty().all()}

    def tokens(role: str) -> NDArray:
        return np.nan_to_num(numbers.whole(columns[role], 0, MAX_TOKENS))

    if "hash_ids" in columns:
        hashes, lengths = _chains(columns["hash_ids"], rows.name)
        usual_tokens = layout_of(next(iter(rows.keys))).hash_tokens
        size = _hash_tokens(lengths, requests.prompt_tokens, usual_tokens)
        note = f"Each of the hash_ids stands for {size:,} tokens."
        return requests.with_prefixes(prefixes_from_hashes(hashes, lengths, size)), None, [note]
    pair = {"prefix_id", "prefix_tokens"}
    if pair <= columns.keys():
        ids = np.where(columns["prefix_id"].is_empty(), "", columns["prefix_id"].texts())
        ids[ids == "-1"] = ""
        shared_tokens = tokens("prefix_tokens")
        over = int(((shared_tokens > requests.prompt_tokens) & (ids != "")).sum())
        note = f"prefix_tokens exceeds the prompt in {over:,} rows. Their whole prompts are shared."
        prefixes = prefixes_from_ids(ids, shared_tokens, len(ids))
        return requests.with_prefixes(prefixes), None, [note] if over else []
    if cached is None and "prefix_tokens" in columns:
        cached = tokens("prefix_tokens").astype(np.int32)
    if cached is None and "prefix_id" in columns:
        return requests, None, ["No prompts are shared, since prefix_id has no prefix_tokens."]
    return requests, cached, []


def _chains(column: Column, source: str) -> tuple[NDArray, NDArray]:
    """All the hashes in a row, as numbers, and how many each request has."""
    column.require(
        column.matches(_CHAIN) | column.is_empty(),
        ". Give a flat list of hashes such as [0, 14, 15], or --columns hash_ids=-.",
    )
    hashes, lengths = [], []
    for chunk in column.chunks:
        texts = pc.if_else(is_nothing(chunk.cells.dictionary), "", chunk.cells.dictionary)
        words = pc.replace_substring_regex(texts, r"""[\[\](){}"',;|\s]+""", " ")
        words = pc.utf8_trim_whitespace(words).take(chunk.cells.indices)
        chains = pc.split_pattern(pc.if_else(pc.equal(words, ""), None, words), " ")
        hashes.append(chains.flatten())
        lengths.append(pc.list_value_length(chains).fill_null(0).to_numpy())
        if sum(map(len, hashes)) > MAX_HASHES:
            raise InputError(
                f"{source} has over {MAX_HASHES:,} hash_ids, which is the limit. Give a shorter "
                "log, or --columns hash_ids=-."
            )
    encoded = pa.chunked_array(hashes, pa.string()).dictionary_encode()
    codes = [np.empty(0, np.int32), *(chunk.indices.to_numpy() for chunk in encoded.chunks)]
    return np.concatenate(codes), np.concatenate(lengths)


def _hash_tokens(lengths: NDArray, prompt_tokens: NDArray, usual_tokens: int) -> int:
    """The size with which the chains span their prompts, or else the layout's usual one."""
    prompt_tokens, lengths = prompt_tokens[lengths > 0], lengths[lengths > 0]
    for size in (usual_tokens, *_HASH_SIZES_TOKENS):
        if (abs(prompt_tokens / size - lengths) < 1).sum() >= _FITTING_SHARE * len(lengths):
            return size
    return usual_tokens
