"""Speculative decoding: a step checks some drafted tokens of each request, and keeps the good."""

from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from loratwin.core.errors import InputError, require_between
from loratwin.core.profile.costs import Cost, Physics, StepCosts
from loratwin.core.profile.memory import MemoryModel
from loratwin.core.storage.files import Frozen

MOST_DRAFT_TOKENS = 64
Method = Literal["ngram", "mtp", "eagle", "eagle3", "draft_model"]
# N-grams draft only where the text repeats itself. This share of their tokens was accepted in
# Manas Pathak's runs (mapathak-commits/inference-wall), which tells the drafts from the gain.
_NGRAM_ACCEPTED_SHARE = 0.21
_LEAST_STEPS = 100  # for a mean gain


class Plain(Frozen):
    """What differs in the same server without speculation."""

    step: StepCosts
    physics: Physics
    memory: MemoryModel
    block_tokens: int = Field(ge=1, le=2**20)
    graph_tokens: int = Field(ge=0, le=2**24)
    async_scheduling: bool


class Speculation(Frozen):
    method: Method
    draft_tokens: int = Field(ge=1, le=MOST_DRAFT_TOKENS)
    # The mean that a request gains in a step. It is never guessed, so the twin needs it given.
    tokens_per_step: float | None = Field(default=None, ge=1)
    # Checking a drafted token, beside the token curve: its logits, and its recurrent state.
    draft_token_ms: Cost = 0
    plain: Plain | None = None

    @model_validator(mode="after")
    def _gains_no_more_than_it_drafts(self) -> Self:
        if (self.tokens_per_step or 1) > 1 + self.draft_tokens:
            raise ValueError("tokens_per_step is over 1 + draft_tokens")
        return self

    @property
    def gain(self) -> float:
        if self.tokens_per_step is None:
            raise InputError(
                "The server speculates, so give --tokens-per-step: the mean tokens that a request "
                "gains in a step, on your traffic. `loratwin calibrate --metrics` reads it from a "
                "server."
            )
        return self.tokens_per_step

    def checked_tokens(self, gain: Any) -> Any:
        """The mean tokens that a request with this gain puts into a step."""
        if self.method != "ngram":
            return 1.0 + self.draft_tokens + 0 * gain
        return 1 + np.minimum(self.draft_tokens, (gain - 1) / _NGRAM_ACCEPTED_SHARE)


def require_gain(label: str, tokens_per_step: float, draft_tokens: int) -> None:
    label = f"With {draft_tokens} drafted, {label}"
    require_between(label, tokens_per_step, 1, 1 + draft_tokens)


def require_same_speculation(described: Speculation | None, speculates: bool, source: str) -> None:
    if speculates and not described:
        raise InputError(
            f"{source} shows speculative decoding. Give the server's --serve line, or its "
            "--draft-model and --draft-tokens."
        )
    if described and not speculates:
        raise InputError(f"{source} shows no speculative decoding. Leave out the draft.")


class Drafts(NamedTuple):
    """What a server has counted. First tokens come from a prefill, so they are left out."""

    decoded_tokens: float
    accepted_tokens: float

    def since(self, earlier: "Drafts") -> "Drafts":
        return Drafts(*np.subtract(self, earlier).tolist())

    @property
    def gain(self) -> float | None:
        """Each step gives a request one token beside its accepted drafts.

        vLLM's own acceptance length is higher, since it leaves out the steps that had no draft.
        """
        steps = self.decoded_tokens - self.accepted_tokens
        return round(self.decoded_tokens / steps, 3) if steps >= _LEAST_STEPS else None
