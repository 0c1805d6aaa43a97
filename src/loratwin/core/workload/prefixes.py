"""Which requests begin alike.

Prompts form a tree, whose edges are strands. A strand continues its parent from token
`start_tokens` on. A request names the last strand that it shares, and how far. Strand 0 is none.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from loratwin.core.compiled import int64, kernel, uint64
from loratwin.core.errors import InputError, require_whole
from loratwin.core.workload.draws import splitmix
from loratwin.core.workload.requests import MAX_TOKENS, Prefixes, Requests, whole_numbers_between

STRAND = np.dtype([("parent", "i4"), ("start_tokens", "i4")])
NO_STRANDS, ONE_STRAND = np.zeros(1, STRAND), np.zeros(2, STRAND)
MOONCAKE_HASH_TOKENS = 512
# A count of cached tokens is a system prompt if this share of its adapter's hits have it.
_SYSTEM_PROMPT_SHARE = 0.25
_LONGEST_PAUSE_S = 600


def with_system_prompts(requests: Requests, tokens: int | NDArray) -> Requests:
    """Each prompt's first `tokens` are shared within its adapter.

    One strand serves all adapters, since they share no blocks.
    """
    if not np.any(tokens):
        return requests
    strand, shared_tokens = np.ones((2, len(requests.adapter)), np.int32)
    shared_tokens[:] = tokens
    return requests.with_prefixes(Prefixes(strand, shared_tokens, ONE_STRAND))


def as_conversations(requests: Requests, cached: NDArray) -> Prefixes | None:
    """The least sharing that explains each request's `cached` tokens, or None if system prompts do.

    A request continues the earliest of its adapter's recent ones that left just so many tokens.
    Beyond those turns, only an adapter's usual count is shared.
    """
    arrival_s, adapter, prompt, output = requests
    keys = (adapter.astype(np.int64) + 1) << 32
    counts, times = np.unique((keys | cached)[cached > 0], return_counts=True)
    owner, system = counts >> 32, np.zeros(adapter.max() + 2, np.int32)
    is_usual = (times > 1) & (times >= _SYSTEM_PROMPT_SHARE * np.bincount(owner, times)[owner])
    system[owner[is_usual][::-1]] = counts[is_usual][::-1] & 0xFFFFFFFF  # the shortest wins
    own_system = system[adapter + 1] * (cached >= system[adapter + 1])
    asking = np.flatnonzero(cached > own_system)
    if not len(asking):
        return None

    # A cache holds whole blocks, of the prompt alone or with all or nearly all of the output.
    block, count = np.gcd.reduce(cached), len(cached)
    left = [keys | (prompt + more) // block * block for more in (0, output - 1, output)]
    distinct, codes = np.unique(np.concatenate(left), return_inverse=True)
    offers = np.sort(codes * count + np.tile(np.arange(count), len(left)))
    wanted = (keys | cached)[asking]
    code = distinct.searchsorted(wanted).clip(max=len(distinct) - 1)
    since = arrival_s.searchsorted(arrival_s[asking] - _LONGEST_PAUSE_S)
    offer = offers[offers.searchsorted(code * count + since).clip(max=len(offers) - 1)]
    row = offer % count
    is_found = (distinct[offer // count] == wanted) & (row >= since) & (row < asking)
    continued, first = np.unique(row[is_found], return_index=True)  # each only once
    turns = asking[is_found][first]

    root = np.arange(count)
    root[turns] = continued
    while (root[root] != root).any():
        root = root[root]
    shared = own_system.copy()
    shared[turns] = cached[turns]
    shared[continued] = np.maximum(shared[continued], np.minimum(cached[turns], prompt[continued]))
    roots = np.unique(root[turns])
    strands = np.zeros(len(ONE_STRAND) + len(roots), STRAND)
    strands["parent"][2:], strands["start_tokens"][2:] = own_system[roots] > 0, own_system[roots]
    strand = (own_system > 0).astype(np.int32)
    strand[roots] = 2 + np.arange(len(roots))
    return Prefixes(strand[root], shared, strands)


def compacted(prefixes: Prefixes) -> Prefixes:
    """With only the strands that its requests use."""
    used = _with_ancestors(prefixes.strand, prefixes.strands)
    strands = prefixes.strands[used]
    strands["parent"] = used.searchsorted(strands["parent"])
    strand = used.searchsorted(prefixes.strand).astype(np.int32)
    return Prefixes(strand, prefixes.shared_tokens, strands)


def has_distinct_prefixes(requests: Requests) -> bool:
    """Whether they have more than a system prompt for each adapter, as conversations do."""
    return requests.prefixes is not None and len(requests.prefixes.strands) > len(ONE_STRAND)


def reusable_tokens(requests: Requests) -> NDArray[np.int32]:
    """The most that any cache could serve of each prompt. A strand's first request computes it."""
    if requests.prefixes is None:
        return np.zeros(len(requests.adapter), np.int32)
    strand, shared_tokens, strands = requests.prefixes
    tokens = np.minimum(shared_tokens, requests.prompt_tokens - 1)
    first = np.unique(strand, return_index=True)[1]
    tokens[first] = np.minimum(tokens[first], strands["start_tokens"][strand[first]])
    return tokens


def _with_ancestors(strand: NDArray, strands: NDArray) -> NDArray:
    is_used = np.zeros(len(strands), bool)
    is_used[0] = True
    while len(strand := strand[~is_used[strand]]):
        is_used[strand] = True
        strand = strands["parent"][strand]
    return np.flatnonzero(is_used)


def prefixes_from_ids(ids: ArrayLike, tokens: ArrayLike, count: int) -> Prefixes:
    """Requests with one id share their leading `tokens`. None, NaN, "" and -1 are no id."""
    import pandas as pd

    labels = pd.Series(np.asarray(ids, object) if isinstance(ids, list) else ids)
    tokens = np.full(count, tokens) if np.ndim(tokens) == 0 else tokens
    shared_tokens = whole_numbers_between("prefix_tokens", tokens, 0, MAX_TOKENS)
    if not len(labels) == len(shared_tokens) == count:
        raise InputError("Give a prefix_id and prefix_tokens for every request.")
    codes, distinct = pd.factorize(labels.mask(labels.isin([-1, ""])))
    strand = (codes + 1).astype(np.int32)
    return Prefixes(strand, shared_tokens * (strand > 0), np.zeros(len(distinct) + 1, STRAND))


def prefixes_from_chains(chains: Sequence[Sequence], hash_tokens: int, count: int) -> Prefixes:
    """From a list for each request, with a hash for every `hash_tokens` of its prompt."""
    import pandas as pd

    try:
        lengths = np.array([len(chain) for chain in chains], np.int64)
        hashes = pd.factorize(pd.Series([each for chain in chains for each in chain]))[0]
    except TypeError as error:
        raise InputError(
            "block_hashes must be a list of numbers or texts for each request."
        ) from error
    if len(lengths) != count:
        raise InputError("Give a list of block_hashes for every request, even an empty one.")
    return prefixes_from_hashes(hashes, lengths, hash_tokens)


def prefixes_from_hashes(hashes: NDArray, lengths: NDArray, hash_tokens: int) -> Prefixes:
    """`hashes` are all the chains in a row. Two requests share as far as their chains agree."""
    require_whole("hash_tokens", hash_tokens, 1, MAX_TOKENS)
    count = len(lengths)
    offsets = np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))
    strand, strands = np.zeros(count, np.int32), np.zeros(count + 1, STRAND)
    owner, children = np.zeros(count + 1, np.int64), np.zeros(2 << count.bit_length(), np.int32)
    used = _grow_tree(hashes.astype(np.int64), offsets, strand, strands, owner, children)
    strands = strands[:used].copy()
    # The tree was grown in hashes.
    strands["start_tokens"] = np.minimum(strands["start_tokens"] * int64(hash_tokens), MAX_TOKENS)
    shared_tokens = np.minimum(np.diff(offsets) * hash_tokens, MAX_TOKENS)
    return Prefixes(strand, shared_tokens.astype(np.int32), strands)


@kernel
def _grow_tree(
    hashes: NDArray,
    offsets: NDArray,
    last_strand: NDArray,
    strands: NDArray,
    owner: NDArray,
    children: NDArray,
) -> int:
    """A strand is the rest of the first chain to take it. `children` is a hash table of strands."""
    used, mask = 1, len(children) - 1
    for row in range(len(last_strand)):
        chain, strand, matched = hashes[offsets[row] : offsets[row + 1]], 0, 0
        while matched < len(chain):
            mixed = splitmix(splitmix(uint64(chain[matched]), strand), matched)
            place = int64(mixed & uint64(mask))
            while True:
                child = int64(children[place])
                if child == 0:
                    break
                is_here = strands[child].parent == strand and strands[child].start_tokens == matched
                if is_here and hashes[offsets[owner[child]] + matched] == chain[matched]:
                    break
                place = (place + 1) & mask
            if child == 0:
                child = children[place] = used
                strands[child].parent, strands[child].start_tokens = strand, matched
                owner[child] = row
                used += 1
            strand, known = child, hashes[offsets[owner[child]] : offsets[owner[child] + 1]]
            while matched < min(len(chain), len(known)) and chain[matched] == known[matched]:
                matched += 1
        last_strand[row] = strand
    return used
