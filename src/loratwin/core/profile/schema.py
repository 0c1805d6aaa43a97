"""The profile file, and the profiles that ship with loratwin."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, field_serializer, field_validator, model_validator

from loratwin.core.errors import InputError
from loratwin.core.profile.costs import NO_PHYSICS, LoadCosts, Physics, StepCosts
from loratwin.core.profile.engine import (
    EngineSettings,
    caches_prefixes,
    gpu_count,
    with_prefix_flag,
)
from loratwin.core.profile.groups import ONE_GROUP, tokens_per_block
from loratwin.core.profile.memory import MemoryModel, slot_rank
from loratwin.core.profile.shapes import ModelShape, weight_bytes
from loratwin.core.profile.speculation import Speculation, require_gain
from loratwin.core.profile.step_time import (
    StepShape,
    least_time,
    prefill_pairs,
    server_costs,
    step_time,
)
from loratwin.core.profile.versions import warn_once_if_unchecked
from loratwin.core.storage.files import Frozen, read_document, write_document
from loratwin.core.workload import Lengths, ShareGptShape

SHIPPED_FOLDER = Path(__file__).parent / "shipped"
# Profiles without a measured cost of attention were fitted on prompts up to about this long.
_SHORT_CONTEXT_TOKENS = 2048
MOST_SLOWER = 10.0
# An estimate of format 2 has no margin, and lacks costs of LoRA that are up to 26% of a step.
FORMAT_2_SLOWER = 0.5
# As in `--kv-cache-dtype fp8_e4m3`. vLLM also takes underscores and abbreviations.
_QUANTISED_KV = re.compile(r"--kv[-_]cache[-_]d\w*[ =]\w*?(?:fp|int)(?P<bits>[48])")


@lru_cache(4)
def _lengths_of(pairs: tuple[tuple[int, int], ...]) -> Lengths:
    prompt_tokens, output_tokens = zip(*pairs, strict=True)
    return Lengths(prompt_tokens, output_tokens)


class PrefillAttention(NamedTuple):
    """Unless it is measured, it comes from the model's shape and the cost of a prefill token."""

    pair_ms: float
    free_tokens: int  # the context whose attention `prefill_token_ms` already includes
    is_measured: bool


class Setup(Frozen):
    """One model on one device under one vLLM. A profile and a testbed both start with these."""

    format_version: int = Field(default=3, ge=1)
    name: str
    origin: str
    device: str
    device_memory_gib: float = Field(gt=0)
    model: ModelShape
    engine: EngineSettings
    # The arguments of `vllm serve` that all starts shared, which a plan's servers get too.
    server_args: tuple[str, ...] = ()
    # The config.json of a measured model, if `model` does not tell all its layers.
    model_json: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_1(cls, fields: Any) -> Any:
        """Format 1 was measured without prefix caching, unless its arguments turned that on."""
        if not isinstance(fields, dict) or fields.get("format_version") != 1:
            return fields
        engine, words = fields.get("engine"), fields.get("server_args")
        if isinstance(engine, dict) and isinstance(words, list | tuple):
            is_on = caches_prefixes(map(str, words), default=False)
            fields = fields | {"engine": {"prefix_caching": is_on} | engine}
        return fields | {"format_version": 2}

    @field_validator("format_version")
    @classmethod
    def _is_saved_in_the_newest_format(cls, version: int) -> int:
        return max(version, 3)

    @field_validator("server_args")
    @classmethod
    def _name_whole_gpus(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        gpu_count(words)
        return words

    @property
    def gpus_per_server(self) -> int:
        return gpu_count(self.server_args)

    @property
    def description(self) -> str:
        return f"{self.model.name} on {self.device}, vLLM {self.engine.vllm_version}"


class Testbed(Setup):
    """A set-up that was measured."""

    __test__ = False  # not a pytest class

    # What the client sent, where that is known. Otherwise calibration estimates it.
    request_lengths: ShareGptShape | None = None


class CalibratedRange(Frozen):
    """The largest values among the runs that the costs were fitted on."""

    max_adapters: int
    max_slots: int
    max_rank: int
    max_rate_per_s: float


class EstimateBasis(Frozen):
    """What an estimated profile rests on. Sizes are for one GPU."""

    gpu_type: str
    has_experts: bool
    weight_type: str
    # That it is an estimate, with its errors at sites that were left out of its fit.
    statement: str
    error_pct: float | None = Field(default=None, ge=0)  # the typical one of those, in speed
    # What no real run backs: in any case, and where the server has adapters.
    cautions: tuple[str, ...] = ()
    lora_cautions: tuple[str, ...] = ()
    # How much slower a real server may be, without and with adapters: see `margin.py`.
    slower: float = Field(default=FORMAT_2_SLOWER, ge=0, le=MOST_SLOWER)
    lora_slower: float = Field(default=FORMAT_2_SLOWER, ge=0, le=MOST_SLOWER)
    needs_checkpoint: bool = False  # the model's own files do not hold its `weight_type`
    weights_gib: float = Field(ge=0)
    kv_bytes_per_token: int = Field(ge=1)
    # How much less, and how much more, KV cache a real start may have.
    less_kv_gib: float = Field(ge=0)
    more_kv_gib: float = Field(ge=0)
    pinned_bytes_per_rank: float = Field(ge=0)
    longest_model_len: int | None = Field(default=None, ge=2)
    adapter_modules: tuple[str, ...] = ()  # that vLLM accepts in an adapter, if known
    has_lora: bool = True  # vLLM has LoRA for this model


class Profile(Setup):
    """A set-up with its memory model and costs, which may or may not have been calibrated."""

    memory: MemoryModel
    step: StepCosts
    load: LoadCosts
    physics: Physics = NO_PHYSICS
    speculation: Speculation | None = None
    # An estimate has this, also once observations from outside have corrected it.
    estimate: EstimateBasis | None = None
    request_lengths: ShareGptShape = ShareGptShape()
    # Prompt and output tokens of a sample of some trace's requests, which replace those.
    trace_lengths: tuple[tuple[int, int], ...] = ()
    # Only a profile that was fitted to measurements has these three.
    calibrated: CalibratedRange | None = None
    held_out_errors: dict[str, float] = Field(default_factory=dict)
    cost_basis: dict[str, Literal["observed", "estimated"]] = Field(default_factory=dict)

    @field_validator("physics", mode="before")
    @classmethod
    def _null_means_all_zero(cls, physics: Any) -> Any:
        return NO_PHYSICS if physics is None else physics

    @field_serializer("physics")
    def _all_zero_is_saved_as_null(self, physics: Physics) -> Physics | None:
        return None if physics == NO_PHYSICS else physics

    def __hash__(self) -> int:
        """By a part alone, so that a cache can quickly look a profile up."""
        return hash(self.step)

    @property
    def description(self) -> str:
        kind = (
            "an estimate, corrected by measurements"
            if self.calibrated
            else "estimated, not measured"
        )
        traced = ", with a trace's request lengths" * bool(self.trace_lengths)
        return super().description + (f" ({kind})" if self.estimate else "") + traced

    @property
    def weights_gib(self) -> float:
        """On each GPU of the server. A measured profile does not say if they are quantised."""
        if self.estimate:
            return self.estimate.weights_gib
        return self.memory.weights_gib or weight_bytes(self.model) / 2**30 / self.gpus_per_server

    @property
    def lengths(self) -> Lengths:
        """Those of its trace, or those that it was measured with, or else ShareGPT's."""
        if self.trace_lengths:
            return _lengths_of(self.trace_lengths)
        return Lengths.sharegpt(self.request_lengths)

    @property
    def prefill_attention(self) -> PrefillAttention:
        if self.step.prefill_pair_ms or self.estimate:
            return PrefillAttention(self.step.prefill_pair_ms, 0, is_measured=True)
        most = self.engine.max_batched_tokens
        token_ms = self.step.prefill_token_ms + float(self.curve_ms(most)) / most
        pair_ms = token_ms / self.model.pairs_per_token_of_work
        return PrefillAttention(pair_ms, _SHORT_CONTEXT_TOKENS, is_measured=False)

    def server_costs(
        self,
        slots: int,
        max_rank: int,
        kernels_follow_batch: bool = False,
        cpu_adapters: int | None = None,
    ) -> dict[str, float]:
        """What `step_time` takes."""
        costs = vars(self.step) | {"prefill_pair_ms": self.prefill_attention.pair_ms}
        server = (slots, max_rank, kernels_follow_batch, cpu_adapters)
        if self.speculation is None:
            return server_costs(costs, self.physics, self.engine, *server)
        checked = self.checked_tokens
        costs["decode_token_ms"] += (checked - 1) * self.speculation.draft_token_ms
        return server_costs(costs, self.physics, self.engine, *server, checked_tokens=checked)

    @property
    def tokens_per_step(self) -> float:
        """That a decoding request gains."""
        return self.speculation.gain if self.speculation else 1.0

    @property
    def checked_tokens(self) -> float:
        """That a decoding request puts into a step. `StepShape.decode_tokens` counts these."""
        speculation = self.speculation
        return float(speculation.checked_tokens(speculation.gain)) if speculation else 1.0

    @property
    def draft_tokens(self) -> int:
        return self.speculation.draft_tokens if self.speculation else 0

    def curve_ms(self, tokens: Any) -> Any:
        return self.physics.curve.ms_at(tokens, self.engine.graph_tokens)

    def prompt_pairs(self, prompt_tokens: Any) -> Any:
        """What a whole prompt adds to `StepShape.prefill_pairs`, however it is cut into chunks."""
        return prefill_pairs(0.0, prompt_tokens, self.prefill_attention.free_tokens)

    def step_ms(self, shape: StepShape, cpu_adapters: int | None = None) -> Any:
        """The time of a step of `shape`, as the twin prices it."""
        costs = self.server_costs(shape.slots, shape.max_rank, cpu_adapters=cpu_adapters)
        curve_s = self.curve_ms(shape.decode_tokens + shape.prefill_tokens) / 1e3
        return 1e3 * step_time(costs, shape, curve_s)

    def least_ms(self, shape: StepShape) -> Any:
        """A lower bound on the time of the work in `shape`, in any steps and on any slots."""
        costs = self.server_costs(shape.slots, shape.max_rank, kernels_follow_batch=True)
        most = self.engine.max_batched_tokens
        sizes = np.minimum([*self.physics.curve.tokens, most], most)
        token_share_s = float(np.min((self.step.base_ms + self.curve_ms(sizes)) / 1e3 / sizes))
        return 1e3 * least_time(costs, shape, token_share_s)

    def kv_tokens(self, slots: int, max_rank: int) -> int:
        return self.memory.kv_tokens(slots, slot_rank(max_rank), self.engine.block_tokens)

    def starts(self, slots: int, max_rank: int, max_model_len: int | None = None) -> bool:
        return self.kv_tokens(slots, max_rank) >= self.tokens_to_start(max_model_len)

    def tokens_to_start(self, max_model_len: int | None = None) -> int:
        """vLLM refuses to start unless the KV cache holds one sequence of `max_model_len`."""
        length = max_model_len or self.engine.max_model_len
        if self.memory.groups == ONE_GROUP:
            return length
        blocks = self.most_blocks(length, states=1 + self.engine.prefix_caching)
        return math.ceil(blocks * self.tokens_per_block)

    @property
    def tokens_per_block(self) -> float:
        return tokens_per_block(self.memory.groups, self.engine.block_tokens)

    def kv_blocks(self, slots: int, max_rank: int) -> int:
        room_tokens = self.memory.room_tokens(slots, slot_rank(max_rank))
        return max(0, int(room_tokens // self.tokens_per_block))

    def most_blocks(self, tokens: int, states: int) -> int:
        """That one request holds, with so many `states` in each group beside its drafts'."""
        engine = self.engine
        sizes = (engine.block_tokens, engine.most_in_flight_tokens, states + self.draft_tokens)
        return int(sum(each.most_blocks(tokens, *sizes) for each in self.memory.groups))

    def held_tokens(self, context_tokens: Any) -> Any:
        """The KV tokens that a decoding request holds on average, if it shares none."""
        sizes = (self.engine.block_tokens, 1 + self.draft_tokens)
        blocks = sum(each.mean_blocks(context_tokens, *sizes) for each in self.memory.groups)
        return blocks * self.tokens_per_block

    @property
    def kv_bytes_per_token(self) -> float:
        """On each GPU of the server."""
        if self.estimate:
            return self.estimate.kv_bytes_per_token
        if self.memory.kv_bytes_per_token:
            return self.memory.kv_bytes_per_token
        token_bytes = self.model.kv_bytes_per_token / min(self.gpus_per_server, self.model.kv_heads)
        if quantised := _QUANTISED_KV.search(" ".join(self.server_args)):
            token_bytes *= int(quantised["bits"]) / (8 * self.model.dtype_bytes)
        return token_bytes

    def require_lora(self) -> None:
        if self.estimate and not self.estimate.has_lora:
            raise InputError(
                f"vLLM has no LoRA for the family of {self.model.name}, so it cannot serve "
                "adapters. Choose another base model, or serve this one without slots."
            )

    def with_changes(self, **sections: Mapping[str, object]) -> "Profile":
        """A copy with some keys replaced, as in `with_changes(step={"base_ms": 5})`."""
        changed = {
            name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()
        }
        return self.model_copy(update=changed)

    def slowed(self, slower: float) -> "Profile":
        """A server on which everything takes this share longer."""
        if not slower:
            return self
        costs = {name: getattr(self, name) for name in ("step", "load", "physics")}
        slowed = self.model_copy(update={name: _times(c, 1 + slower) for name, c in costs.items()})
        if self.speculation is None:
            return slowed
        draft_token_ms = self.speculation.draft_token_ms * (1 + slower)
        return slowed.with_changes(speculation={"draft_token_ms": draft_token_ms, "plain": None})

    def with_tokens_per_step(self, tokens_per_step: float | None) -> "Profile":
        """It follows from the traffic, so even a stored profile takes another."""
        if tokens_per_step is None:
            return self
        if self.speculation is None:
            raise InputError(
                "--tokens-per-step is for a server that speculates. Give --draft-model with "
                "--gpu-type, or leave it out."
            )
        require_gain("--tokens-per-step", tokens_per_step, self.draft_tokens)
        return self.with_changes(speculation={"tokens_per_step": float(tokens_per_step)})

    def without_speculation(self) -> "Profile | None":
        """None if it does not speculate, or does not say what it costs without."""
        if not (self.speculation and (plain := self.speculation.plain)):
            return None
        of_engine = dict(plain)
        own = {name: of_engine.pop(name) for name in ("step", "physics", "memory")}
        return self.model_copy(update=own | {"speculation": None}).with_changes(engine=of_engine)

    def with_prefix_caching(self, is_on: bool | None) -> "Profile":
        """For the twin and a plan's servers alike. None leaves it as it is."""
        if is_on is None:
            return self
        changed = self.with_changes(engine={"prefix_caching": is_on})
        return changed.model_copy(update={"server_args": with_prefix_flag(self.server_args, is_on)})

    def save(self, path: str | Path) -> None:
        write_document(path, self)


@lru_cache(256)
def _times(costs: Any, factor: float) -> Any:
    """Every time in some costs, however deep, multiplied."""
    if isinstance(costs, Frozen):
        timed = (name for name, value in costs if name.endswith("ms") or isinstance(value, Frozen))
        return costs.model_copy(update={n: _times(getattr(costs, n), factor) for n in timed})
    return (
        tuple(factor * ms for ms in costs) if isinstance(costs, tuple) else costs and factor * costs
    )


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED_FOLDER.glob("*.json"))


def profile_path(name_or_path: str | Path) -> Path:
    """The file of a shipped profile's name. Anything else is a path already."""
    name = str(name_or_path).lower()
    return SHIPPED_FOLDER / f"{name}.json" if name in shipped_names() else Path(name_or_path)


def load_profile(name_or_path: str | Path) -> Profile:
    """A shipped profile by its name, or a profile file."""
    path = profile_path(name_or_path)
    if not path.exists():
        raise InputError(
            f"Unknown profile {str(name_or_path)!r}. Give a profile file, or one of: "
            f"{', '.join(shipped_names())}."
        )
    profile = read_document(path, Profile, "profile")
    _require_kv_cache_fits(profile, path)
    warn_once_if_unchecked(profile.engine.vllm_version)
    return profile


def _require_kv_cache_fits(profile: Profile, path: Path) -> None:
    """The weights are left out, since a profile does not say whether they are quantised."""
    tokens, device_gib = profile.memory.kv_tokens_without_slots, profile.device_memory_gib
    if (kv_gib := tokens * profile.kv_bytes_per_token / 2**30) > device_gib:
        raise InputError(
            f"{path}: memory.kv_tokens_without_slots is {tokens:,.0f}, which takes "
            f"{kv_gib:,.2f} GiB for this model, but device_memory_gib is {device_gib:g}. "
            "Correct either key or the model's shape, or measure again with loratwin profile."
        )
