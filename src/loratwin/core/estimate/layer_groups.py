"""How vLLM sorts a model's layers into groups that can share one pool of blocks."""

import math
from typing import NamedTuple

from loratwin.core.estimate.architecture import Attention, State
from loratwin.core.estimate.server import Server
from loratwin.core.profile.groups import LayerGroups

_INDEX_SCALE_BYTES = 4  # beside a token's key for the index, which is in FP8
# Kinds of layers whose counts are nearer than this make one group each.
_NEAR_COUNTS = 1.5


class KvLayout(NamedTuple):
    groups: tuple[LayerGroups, ...]
    block_tokens: int
    bytes_per_token: int  # if every group holds it


def kv_layout(server: Server) -> KvLayout:
    """Padding gives all groups equally many layers, and all blocks equally many bytes."""
    attention, draft = server.attention, server.draft
    layer_bytes = [token_bytes(server, each) for each in attention]
    counts = [each.layers for each in attention]
    if draft:  # its cache joins that of the first kind
        draft_bytes = sum(each.layers * token_bytes(draft, each) for each in draft.attention)
        counts[0] += math.ceil(draft_bytes / layer_bytes[0] - 0.25)
    frees_windows = server.release >= (0, 9) or server.is_before_model
    windows = [each.window_tokens * frees_windows for each in attention]
    windows = [tokens * (tokens < server.max_model_len) for tokens in windows]
    block_tokens, page_bytes = 64 if server.release >= (0, 34) else 16, max(layer_bytes)
    for state in server.states:
        block_tokens *= math.ceil(state_bytes(server, state) / (block_tokens * page_bytes))
        counts.append(state.layers)
    size = max(counts) if max(counts) < _NEAR_COUNTS * min(counts) else min(counts)
    groups = [
        LayerGroups(
            kind="window" if tokens else "full",
            count=math.ceil(count / size),
            window_tokens=tokens,
            stretch=1 if page_bytes % own_bytes else int(page_bytes // own_bytes),
        )
        for count, tokens, own_bytes in zip(counts, windows, layer_bytes, strict=False)
    ]
    groups += [LayerGroups(kind="state", count=math.ceil(n / size)) for n in counts[len(groups) :]]
    total = round(size * page_bytes * sum(each.count / each.stretch for each in groups))
    is_one = all(each.kind == "full" for each in groups)
    return KvLayout((LayerGroups(),) if is_one else tuple(groups), block_tokens, total)


def token_bytes(server: Server, attention: Attention) -> float:
    """In one layer."""
    latent, size = attention.latent, attention.cached_values * server.kv_value_bytes
    if latent is None:
        return size
    return size + (latent.index_size + _INDEX_SCALE_BYTES) * latent.index_layers / attention.layers


def state_bytes(server: Server, state: State) -> int:
    """Of a request, in one layer. The convolution also remembers the drafted tokens."""
    remembered = state.convolution_width * (state.convolution_tokens - 1 + server.draft_tokens)
    return state.values * server.state_value_bytes + remembered * server.value_bytes
