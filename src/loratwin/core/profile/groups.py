"""vLLM's groups of layers. Each draws from one pool of equal blocks, by its own rules."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from loratwin.core.storage.files import Frozen

MOST_GROUPS = 256


class LayerGroups(Frozen):
    """So many groups of one kind. Latent attention is `full`, with smaller tokens."""

    kind: Literal["full", "window", "state"] = "full"
    count: int = Field(default=1, ge=1, le=MOST_GROUPS)
    window_tokens: int = Field(default=0, ge=0, le=2**30)
    # Its tokens are this many times smaller than other groups', so a block holds that many more.
    stretch: int = Field(default=1, ge=1, le=64)

    @model_validator(mode="after")
    def _has_its_window(self) -> Self:
        if (self.kind == "window") != (self.window_tokens > 0):
            raise ValueError("give window_tokens for a window, and for no other kind")
        return self

    def most_blocks(self, tokens: Any, block_tokens: int, in_flight: int, states: int) -> Any:
        """That a request holds on its way to `tokens`. A window also holds those in flight."""
        if self.kind == "state":
            return self.count * states
        if self.kind == "window":
            tokens = np.minimum(tokens, self.window_tokens - 1 + in_flight)
        blocks = np.ceil(tokens / (block_tokens * self.stretch)) + (self.kind == "window")
        return self.count * blocks

    def mean_blocks(self, context_tokens: Any, block_tokens: int, states: float) -> Any:
        """That a decoding request holds, whose last block is half empty."""
        if self.kind == "state":
            return self.count * states
        held_tokens = np.minimum(context_tokens, self.window_tokens or np.inf)
        halves = 1 + (held_tokens < context_tokens)  # so is a full window's first
        return self.count * (held_tokens / (block_tokens * self.stretch) + halves / 2)


ONE_GROUP = (LayerGroups(),)


def tokens_per_block(groups: Sequence[LayerGroups], block_tokens: int) -> float:
    """A KV token is one that every group holds, as in vLLM's log before 0.21."""
    return block_tokens / sum(each.count / each.stretch for each in groups)


def groups_of_share(window_tokens: int, kv_share: float) -> list[dict[str, Any]]:
    """Profile format 2 gave a window only the share of a token's bytes that its layers hold."""
    share = Fraction(kv_share).limit_denominator(64)
    counts = {"full": share.denominator - share.numerator, "window": share.numerator}
    return [
        {"kind": kind, "count": count, "window_tokens": window_tokens * (kind == "window")}
        for kind, count in counts.items()
        if count
    ]
