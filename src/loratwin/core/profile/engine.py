"""The vLLM settings that decide what the scheduler does."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field, model_validator

from loratwin.core.profile.versions import scheduler_behaviour
from loratwin.core.storage.files import Frozen

_PREFIX_FLAGS = {"--enable-prefix-caching": True, "--no-enable-prefix-caching": False}
_PARALLEL_FLAGS = (("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp"))


class EngineSettings(Frozen):
    vllm_version: str
    block_tokens: int = Field(ge=1, le=2**20)
    max_batched_tokens: int = Field(ge=1, le=2**24)
    max_sequences: int = Field(ge=1, le=2**24)
    max_model_len: int = Field(ge=2, le=2**30)
    # Steps with more tokens than this run without CUDA graphs.
    graph_tokens: int = Field(default=512, ge=0, le=2**24)
    # The next step is scheduled while this one runs, so blocks come free a step later.
    async_scheduling: bool = False
    # Admission needs room for the whole sequence, not just for its first chunk.
    reserve_whole_sequence: bool = False
    # A request whose last step is in flight still holds its adapter's slot.
    finishing_holds_slot: bool = False
    # Requests that begin alike share those KV blocks, which outlive them while there is room.
    prefix_caching: bool = False
    # LoRA's kernels are launched for the adapters in a step, and not for every slot.
    specialize_active_lora: bool = False
    # A step of the base model alone has CUDA graphs of its own, without LoRA's kernels.
    skips_lora_without_adapters: bool = False
    # The testbed turns away requests beyond this many unfinished ones.
    max_open_requests: int | None = Field(default=None, ge=1, le=2**30)

    @model_validator(mode="before")
    @classmethod
    def _follow_the_version(cls, fields: Any) -> Any:
        """`reserve_whole_sequence` and `finishing_holds_slot` default to the version's."""
        if isinstance(fields, dict) and isinstance(fields.get("vllm_version"), str):
            return scheduler_behaviour(fields["vllm_version"]) | fields
        return fields

    @property
    def most_in_flight_tokens(self) -> int:
        return self.max_batched_tokens * (1 + self.async_scheduling)


def caches_prefixes(server_args: Iterable[str], default: bool = True) -> bool:
    """Whether `vllm serve` caches prefixes with these arguments, of which the last one wins."""
    settings = [is_on for is_on in map(_prefix_setting, server_args) if is_on is not None]
    return settings[-1] if settings else default


def with_prefix_flag(server_args: Iterable[str], is_on: bool) -> tuple[str, ...]:
    others = (word for word in server_args if _prefix_setting(word) is None)
    return (*others, *(flag for flag in _PREFIX_FLAGS if _PREFIX_FLAGS[flag] == is_on))


def _prefix_setting(word: str) -> bool | None:
    flag = word.replace("_", "-")
    for full, is_on in _PREFIX_FLAGS.items():
        if "enable-pre" in flag and full.startswith(flag):  # vLLM accepts abbreviations
            return is_on
    return None


def flags_of(words: tuple[str, ...]) -> dict[str, str]:
    flags = {}
    for word, following in zip(words, (*words[1:], ""), strict=False):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            flags[flag.replace("_", "-")] = value if equals else following
    return flags


def gpu_count(words: tuple[str, ...]) -> int:
    flags, count = flags_of(words), 1
    for flag, short in _PARALLEL_FLAGS:
        size = flags.get(flag, flags.get(short, "1"))
        if not (size.isdecimal() and int(size) > 0):
            raise ValueError(f"{flag} needs a whole number above 0")
        count *= int(size)
    return count
