"""The state of this scheduler at time zero."""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.profile.groups import ONE_GROUP, LayerGroups
from loratwin.core.profile.speculation import require_gain
from loratwin.core.profile.versions import (
    defers_copies,
    goes_on_after_own_preemption,
    keeps_more_checkpoints,
)
from loratwin.core.twin import state
from loratwin.core.twin.state import Replica
from loratwin.core.workload import Traffic
from loratwin.core.workload.requests import MAX_TOKENS

MAX_TABLE_CELLS = 2**31  # in all replicas together
_ENDLESS = 2**30
# A request may hold a state to resume from, one that is in flight, its latest and its next.
_MOST_CACHED_STATES = 4
_NO_ARRAYS: dict[str, tuple[tuple[int, ...], DTypeLike]] = {
    "groups": ((0,), state.GROUP),
    "running": ((0,), state.RUNNING),
    "tables": ((0, 0), state.TABLE),
    "table_blocks": ((0, 0), np.uint32),
    "blocks": ((0,), state.BLOCK),
}


def needs_groups(profile: Profile) -> bool:
    size = profile.engine.block_tokens
    return bool(profile.memory.groups != ONE_GROUP or profile.speculation or size & (size - 1))


def longest_request(profile: Profile, blocks: int, prefix_caching: bool) -> int:
    """That surely finishes. Its last token is never computed, but drafts run past it."""
    if not needs_groups(profile):
        return blocks * profile.engine.block_tokens + 1
    states, ahead = _MOST_CACHED_STATES if prefix_caching else 1, 2 * profile.draft_tokens - 1

    def needed(tokens: int) -> int:
        return profile.most_blocks(tokens + ahead, states)

    return bisect_right(range(1, 2 * MAX_TOKENS + 1), blocks, key=needed)


def group_arrays(
    profiles: Sequence[Profile], replicas: int, cached_blocks: int, traffic: Traffic
) -> dict[str, NDArray]:
    """The fleet's arrays for the replicas of these profiles. Unused pages take no memory."""
    if not profiles:
        return {
            name: np.empty((replicas, *shape), kind) for name, (shape, kind) in _NO_ARRAYS.items()
        }
    groups = max(sum(each.count for each in profile.memory.groups) for profile in profiles)
    rows = max(profile.engine.max_sequences for profile in profiles)
    tokens = traffic.longest_request_tokens + 2 * max(each.draft_tokens for each in profiles)
    cells = groups * (tokens // min(each.engine.block_tokens for each in profiles) + 1)
    if replicas * rows * cells > MAX_TABLE_CELLS:
        raise InputError(
            f"{replicas:,} replicas of {rows:,} sequences with up to {cells:,} blocks each are "
            f"over the limit of {MAX_TABLE_CELLS:,}. Lower --max-num-seqs, or simulate fewer."
        )
    running = np.zeros((replicas, rows), state.RUNNING)
    running["row"] = np.arange(rows)
    return {
        "groups": np.zeros((replicas, groups), state.GROUP),
        "running": running,
        "tables": np.empty((replicas, rows, groups), state.TABLE),
        "table_blocks": np.empty((replicas, rows, cells), np.uint32),
        "blocks": np.zeros((replicas, cached_blocks + 1), state.BLOCK),
    }


def configure_groups(replica: Replica, profile: Profile, traffic: Traffic) -> None:
    limits, engine, speculation = replica.limits, profile.engine, profile.speculation
    kinds, caches = profile.memory.groups, limits["prefix_caching"]
    groups = [_group(each, profile, caches) for each in kinds for _ in range(each.count)]
    replica.groups[: len(groups)], limits["groups"] = groups, len(groups)
    limits["hit_unit_tokens"] = engine.block_tokens * math.lcm(*(each.stretch for each in kinds))
    limits["defers_copies"] = defers_copies(engine.vllm_version)
    limits["goes_on_after_own_preemption"] = goes_on_after_own_preemption(engine.vllm_version)
    limits["aligns_chunks"] = caches and profile.memory.has_state
    limits["keeps_more_checkpoints"] = caches and keeps_more_checkpoints(engine.vllm_version)
    gains, options = (
        np.full(1 + len(traffic.ranks), profile.tokens_per_step),
        replica.adapter_options,
    )
    if speculation and traffic.tokens_per_step is not None:
        gains[1:] = np.nan_to_num(traffic.tokens_per_step, nan=gains[0])
        for gain in (gains.min(), gains.max()):
            require_gain("an adapter's tokens_per_step", float(gain), speculation.draft_tokens)
    options["gain"] = gains
    options["checked_tokens"] = speculation.checked_tokens(gains) if speculation else 1
    if speculation:
        limits["draft_tokens"] = speculation.draft_tokens
        limits["lookahead_tokens"] = speculation.draft_tokens * (speculation.method != "ngram")


def _group(kind: LayerGroups, profile: Profile, caches: bool) -> tuple[int, ...]:
    """A state is like a window of two tokens. Without caching, it stays in its one block."""
    engine = profile.engine
    size, window = engine.block_tokens * kind.stretch, kind.window_tokens
    if kind.kind == "state":
        return state.STATE, size if caches else _ENDLESS, 2, 1, _ENDLESS
    if kind.kind == "full":
        return state.FULL, size, 0, _ENDLESS, _ENDLESS
    sizes = (engine.max_model_len, engine.block_tokens, engine.most_in_flight_tokens, 0)
    most_blocks = int(kind.most_blocks(*sizes)) // kind.count
    return state.WINDOW, size, window, math.ceil((window - 1) / size), most_blocks
