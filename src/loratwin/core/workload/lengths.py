"""Distributions of prompt and output length."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from loratwin.core.errors import InputError, require_between
from loratwin.core.storage.files import Frozen
from loratwin.core.workload.requests import MAX_TOKENS, whole_numbers_between

# ShareGPT as vLLM's benchmark filters it.
_MIN_TOKENS, _MAX_PROMPT_TOKENS, _MAX_TOTAL_TOKENS = 4, 1024, 2048
_PROMPT_SD_PER_MEAN, _OUTPUT_SD_PER_MEAN = 245 / 223, 208 / 197
# Neighbouring Fibonacci numbers make a lattice that covers the unit square evenly.
_POOL_SIZE, _LATTICE_STRIDE = 2584, 1597


class ShareGptShape(Frozen):
    """ShareGPT-like lengths: two beta distributions joined by a Gaussian copula."""

    mean_prompt_tokens: float = Field(default=223.0, ge=16, le=400)
    mean_output_tokens: float = Field(default=197.0, ge=16, le=600)
    # Long prompts get short answers. Ignoring that overstates KV use by a fifth.
    correlation: float = Field(default=-0.35, gt=-1, lt=1)
    generated_share: float = Field(default=1.0, gt=0, le=1)


class Lengths:
    """A pool of (prompt, output) pairs, from which each request draws one.

    `generated_share` is the share of the output asked for that comes before an end-of-sequence
    token. The pool holds what is generated, while offered load counts what was asked for.
    """

    def __init__(
        self, prompt_tokens: ArrayLike, output_tokens: ArrayLike, generated_share: float = 1.0
    ) -> None:
        self.prompt_tokens = whole_numbers_between("prompt_tokens", prompt_tokens, 1, MAX_TOKENS)
        self.output_tokens = whole_numbers_between("output_tokens", output_tokens, 1, MAX_TOKENS)
        if not 0 < len(self.prompt_tokens) == len(self.output_tokens):
            raise InputError("Give as many output lengths as prompt lengths, and at least one.")
        require_between("generated_share", generated_share, 0.01, 1)
        self.generated_share = generated_share
        self.pairs = self.prompt_tokens + (self.output_tokens.astype(np.int64) << 32)
        self.longest_request_tokens = int((self.prompt_tokens + self.output_tokens).max())
        self.longest_output_tokens = int(self.output_tokens.max())

    @staticmethod
    def fixed(prompt_tokens: int, output_tokens: int) -> "Lengths":
        return Lengths([prompt_tokens], [output_tokens])

    @staticmethod
    def sharegpt(shape: ShareGptShape | None = None) -> "Lengths":
        return _sharegpt_pool(shape or ShareGptShape())


@lru_cache(maxsize=64)
def _sharegpt_pool(shape: ShareGptShape) -> Lengths:
    from scipy.special import ndtr, ndtri

    index = np.arange(_POOL_SIZE)
    share = (index + 0.5) / _POOL_SIZE
    score = ndtri(share)
    independent = score[index * _LATTICE_STRIDE % _POOL_SIZE]
    output_score = shape.correlation * score + np.sqrt(1 - shape.correlation**2) * independent
    prompt = _beta_tokens(share, shape.mean_prompt_tokens, _PROMPT_SD_PER_MEAN, _MAX_PROMPT_TOKENS)
    output = _beta_tokens(
        ndtr(output_score), shape.mean_output_tokens, _OUTPUT_SD_PER_MEAN, _MAX_TOTAL_TOKENS
    )
    return Lengths(prompt, np.minimum(output, _MAX_TOTAL_TOKENS - prompt), shape.generated_share)


def _beta_tokens(share: NDArray, mean_tokens: float, sd_per_mean: float, top: int) -> NDArray:
    from scipy.special import betaincinv

    width = top - _MIN_TOKENS
    mean, variance = (mean_tokens - _MIN_TOKENS) / width, (sd_per_mean * mean_tokens / width) ** 2
    weight = mean * (1 - mean) / variance - 1
    return np.rint(_MIN_TOKENS + width * betaincinv(mean * weight, (1 - mean) * weight, share))
