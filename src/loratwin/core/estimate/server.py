"""The settings of a vLLM server, with each version's defaults filled in."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import NamedTuple

from loratwin.core.errors import InputError, require_between, require_whole
from loratwin.core.estimate.architecture import STORED_NAMES, Architecture, Attention, Linear, State
from loratwin.core.estimate.draft import find_draft
from loratwin.core.estimate.gpus import Gpu
from loratwin.core.estimate.model_files import ModelFiles, ModelSource
from loratwin.core.estimate.quantization import (
    UNQUANTIZED,
    WeightType,
    stored_type,
    stores_fp8_kv_cache,
    type_of,
    weight_type,
)
from loratwin.core.estimate.read_config import read_architecture
from loratwin.core.profile.speculation import MOST_DRAFT_TOKENS, require_gain
from loratwin.core.profile.versions import CHECKED_VERSIONS, has_async_by_default, release

_DTYPE_BYTES = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}
_KV_DTYPE_BYTES = {
    **dict.fromkeys(("bfloat16", "float16", "bf16", "fp16"), 2),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), 1),
}
EMBEDDING_MODULES = ("embed_tokens", "lm_head")
PACKED_MODULES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), "gate_up_proj"),
    **{name: name for name in ("o_proj", "down_proj", "experts", *EMBEDDING_MODULES)},
    **{name: name for name in ("in_proj", "out_proj", "conv1d", "q_b_proj", "kv_b_proj")},
    **{
        name: packed
        for packed in ("in_proj_qkvz", "in_proj_ba", "fused_qkv_a_proj")
        for name in (packed, *STORED_NAMES[packed])
    },
}
# Of the families that can be estimated, those whose class in vLLM 0.36 takes no adapters.
_WITHOUT_LORA = (
    *("bloom", "cohere2_moe", "falcon", "gpt2", "mimo_v2", "mimo_v2_flash", "orion"),
    *("step1", "step3", "step3p5", "step3p7"),
)
# An older vLLM cannot run these families, so what it lacks is not applied to them.
_FIRST_VERSIONS = {"gpt_oss": (0, 10), "gemma4": (0, 19)}
# The last version that is known to lack each of these options.
_LAST_WITHOUT = {
    "async_scheduling": (0, 9),
    "specialize_active_lora": (0, 15),
    "lora_target_modules": (0, 15),
}
MAX_BATCHED_TOKENS = 2**20
DEFAULT_MAX_RANK = 16  # vLLM's --max-lora-rank


@dataclass(frozen=True)
class Options:
    """What the user set. None is the vLLM version's default."""

    tensor_parallel: int = 1
    quantization: str | None = None
    kv_dtype: str | None = None
    vllm_version: str | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    gpu_memory_utilization: float | None = None
    async_scheduling: bool | None = None
    enforce_eager: bool = False
    dtype: str | None = None
    lora_target_modules: Sequence[str] = ()
    fully_sharded_loras: bool = False
    specialize_active_lora: bool = False
    state_dtype: str | None = None
    language_model_only: bool = False
    draft_model: ModelSource | None = None
    draft_tokens: int | None = None
    tokens_per_step: float | None = None

    def __post_init__(self) -> None:
        require_whole("--tensor-parallel", self.tensor_parallel, 1, 1024)
        for flag, value, low, high in (
            ("--max-num-seqs", self.max_num_seqs, 1, 2**20),
            ("--max-num-batched-tokens", self.max_num_batched_tokens, 1, MAX_BATCHED_TOKENS),
            ("--max-model-len", self.max_model_len, 2, 2**30),
        ):
            if value is not None:
                require_whole(flag, value, low, high)
        if self.gpu_memory_utilization is not None:
            require_between("--gpu-memory-utilization", self.gpu_memory_utilization, 0.01, 1)
        _choice("--kv-dtype", self.kv_dtype, _KV_DTYPE_BYTES)
        _choice("--dtype", self.dtype, _DTYPE_BYTES)
        _choice("--state-dtype", self.state_dtype, _DTYPE_BYTES)
        if self.draft_model is not None and self.draft_tokens is None:
            raise InputError("Give --draft-model with --draft-tokens: how many it drafts a step.")
        if self.draft_model is None and (self.draft_tokens, self.tokens_per_step) != (None, None):
            raise InputError(
                "--draft-tokens and --tokens-per-step are for a server that speculates. Give "
                "--draft-model too: ngram, mtp or a draft's config."
            )
        if self.draft_tokens is not None:
            require_whole("--draft-tokens", self.draft_tokens, 1, MOST_DRAFT_TOKENS)
            if self.tokens_per_step is not None:
                require_gain("--tokens-per-step", self.tokens_per_step, self.draft_tokens)
        for module in self.modules:
            if module not in PACKED_MODULES:
                raise InputError(
                    f"--lora-target-modules has {module!r}. Give some of: "
                    f"{', '.join(PACKED_MODULES)}."
                )

    @property
    def modules(self) -> list[str]:
        names = self.lora_target_modules
        return " ".join([names] if isinstance(names, str) else names).replace(",", " ").split()


OPTION_NAMES = tuple(field.name for field in fields(Options))


def _choice(flag: str, name: str | None, bytes_by_name: dict[str, int]) -> int | None:
    if name is None or str(name).lower() == "auto":
        return None
    if str(name).lower() not in bytes_by_name:
        raise InputError(f"{flag} is {name!r}. Give one of: auto, {', '.join(bytes_by_name)}.")
    return bytes_by_name[name.lower()]


class Limits(NamedTuple):
    batched_tokens: int
    sequences: int


def default_limits(
    version: tuple[int, ...], device: str, memory_gib: float, max_model_len: int
) -> tuple[int, int]:
    """`max_num_batched_tokens` and `max_num_seqs`, as `vllm serve` chooses them."""
    if version < (0, 8):  # the old engine cuts only very long prompts into chunks
        return (2048 if max_model_len > 32768 else max(2048, max_model_len)), 256
    if memory_gib >= 160 and version >= (0, 20):
        return 16384, 1024
    if memory_gib >= 70 and "a100" not in device.lower():
        return 8192, 1024
    return 2048, 1024 if version < (0, 8, 5) else 256


def default_utilisation(version: tuple[int, ...]) -> float:
    return 0.9 if version < (0, 20) else 0.92 if version < (0, 34) else 1.0


class Server:
    """A model on some GPUs under one vLLM. Sizes are for one GPU."""

    def __init__(
        self, gpu: Gpu, files: ModelFiles, options: Options, model: Architecture | None = None
    ) -> None:
        """`model` is what the files hold, if it is not what their config describes."""
        self.gpu, self.files, self.options, self.gpus = gpu, files, options, options.tensor_parallel
        self.model = model or read_architecture(files.config, files.name)
        if options.language_model_only:
            self.model = replace(self.model, tower_weights=0, tower_activations=0)
        self.vllm_version = str(options.vllm_version or CHECKED_VERSIONS[-1]).removeprefix("v")
        self.release = release(self.vllm_version)
        self.is_before_model = self.release < _FIRST_VERSIONS.get(self.model.family, ())
        self.value_bytes = _choice("--dtype", options.dtype, _DTYPE_BYTES) or 2
        self.weights: WeightType = weight_type(files.config, options.quantization, files.name)
        self.stored_weights = stored_type(files.config, files.name)
        is_fp8 = self.release >= (0, 14) and stores_fp8_kv_cache(files.config)
        kv_bytes = _choice("--kv-dtype", options.kv_dtype, _KV_DTYPE_BYTES)
        self.kv_value_bytes = kv_bytes or (1 if is_fp8 else self.value_bytes)
        length = options.max_model_len or self.model.max_model_len
        if length is None or length < 2:
            raise InputError(f"{files.name} has no max_position_embeddings. Give --max-model-len.")
        self.max_model_len = length
        self._require_even_split()
        is_float32 = any(state.is_float32 for state in self.model.states)
        state_bytes = _choice("--state-dtype", options.state_dtype, _DTYPE_BYTES)
        self.state_value_bytes = state_bytes or (4 if is_float32 else self.value_bytes)
        self.draft_tokens, source = options.draft_tokens or 0, options.draft_model
        self.drafting = None if source is None else find_draft(source, self.model)
        self.weights_of = cache(self._weights_of)

    @cached_property
    def without_speculation(self) -> "Server":
        plain = replace(self.options, draft_model=None, draft_tokens=None, tokens_per_step=None)
        return Server(self.gpu, self.files, plain, self.model)

    @cached_property
    def draft(self) -> "Server | None":
        """The draft model as if it were served alone, on the same GPUs."""
        if not (self.drafting and self.drafting.model):
            return None
        own_files = self.drafting.files
        options = replace(
            self.without_speculation.options,
            quantization=None if own_files else self.options.quantization,
            kv_dtype="fp8" if self.kv_value_bytes == 1 else None,
            max_model_len=self.max_model_len,
        )
        return Server(self.gpu, own_files or self.files, options, self.drafting.model)

    @property
    def has_lora(self) -> bool:
        return self.model.family not in _WITHOUT_LORA

    @property
    def has_async_by_default(self) -> bool:
        drafts_ngrams = self.drafting is not None and self.drafting.method == "ngram"
        return has_async_by_default(self.vllm_version, drafts_ngrams)

    @property
    def utilisation(self) -> float:
        return self.options.gpu_memory_utilization or default_utilisation(self.release)

    @property
    def quantizes_at_start(self) -> bool:
        """vLLM can make FP8 from 16-bit weights. Any other type needs a checkpoint of its own."""
        return self.weights.name == "fp8" and self.stored_weights is UNQUANTIZED

    @property
    def sizes_kv_cache_last(self) -> bool:
        """The extensible KV cache takes what is free once everything else has been allocated."""
        return self.release >= (0, 34)

    @cached_property
    def limits(self) -> Limits:
        options = self.options
        batched_tokens, sequences = default_limits(
            self.release, self.gpu.label, self.gpu.memory_gib, self.max_model_len
        )
        batched_tokens = options.max_num_batched_tokens or batched_tokens
        return Limits(batched_tokens, min(options.max_num_seqs or sequences, batched_tokens))

    @cached_property
    def attention(self) -> list[Attention]:
        return [group.on_one_of(self.gpus) for group in self.model.attention]

    @cached_property
    def linears(self) -> list[Linear]:
        return self.model.linears(self.gpus)

    @cached_property
    def states(self) -> list[State]:
        return [state.on_one_of(self.gpus) for state in self.model.states]

    def _weights_of(self, linear: Linear) -> WeightType:
        """In a mixture of experts, MXFP4 is for the experts alone."""
        is_spared = self.weights.name == "mxfp4" and self.model.has_experts and linear.experts == 1
        is_spared |= linear.part in ("convolution", "draft") or self.weights is UNQUANTIZED
        kind = UNQUANTIZED if is_spared else type_of(linear, self.files.config, self.weights)
        return kind._replace(bytes_per_weight=self.value_bytes) if kind is UNQUANTIZED else kind

    def has_lora_on(self, module: str) -> bool:
        chosen = {PACKED_MODULES[name] for name in self.options.modules}
        return not chosen or PACKED_MODULES.get(module, module) in chosen

    def with_lora(self, linears: list[Linear]) -> list[Linear]:
        """Those that have a place in the slots. Experts have one from vLLM 0.12."""
        return [
            linear
            for linear in linears
            if self.has_lora_on(linear.name if linear.experts == 1 else "experts")
            and (linear.experts == 1 or self.release >= (0, 12) or self.is_before_model)
        ]

    @property
    def refusal(self) -> str | None:
        """Why vLLM would not start, however much memory there is."""
        shape, longest = self.model.shape, self.model.max_model_len
        if longest and self.max_model_len > longest:
            return (
                f"max_model_len {self.max_model_len:,} is over the model's "
                f"max_position_embeddings, {longest:,}. Lower --max-model-len."
            )
        options, batched_tokens = self.options, self.limits.batched_tokens
        for name, last in _LAST_WITHOUT.items():
            if getattr(options, name) and self.release[:2] <= last:
                flag = name.replace("_", "-")
                return f"vLLM {self.vllm_version} has no --{flag}. Leave it out, or upgrade."
        if (options.max_num_seqs or 0) > batched_tokens:
            return (
                f"--max-num-seqs {options.max_num_seqs:,} is over max_num_batched_tokens, "
                f"{batched_tokens:,}. Lower the one or raise the other."
            )
        checked_tokens = self.limits.sequences * (1 + self.draft_tokens)
        if self.release >= (0, 36) and checked_tokens > batched_tokens:
            return (
                f"with LoRA, {self.limits.sequences:,} sequences and their drafts need "
                f"--max-num-batched-tokens {checked_tokens:,}. Give that, or lower --max-num-seqs."
            )
        if str(options.dtype).lower() == "bfloat16" and self.gpu.capability < 8:
            return f"{self.gpu.name} has no bfloat16. Give --dtype float16."
        sizes = [("vocabulary", shape.vocab_size + -shape.vocab_size % 64)]  # as vLLM pads it
        sizes += [("MLP's size", mlp.size) for mlp in self.model.mlps]
        sizes += [("recurrent heads", state.heads) for state in self.model.states]
        kv_heads = [group.kv_heads for group in self.model.attention]
        sizes += [("KV heads", count) for count in kv_heads if self.gpus % count]
        for noun, size in sizes:
            if size % self.gpus:
                return (
                    f"--tensor-parallel {self.gpus} does not divide the {noun}, {size:,}. "
                    "Give one that does."
                )
        return None

    @property
    def args(self) -> tuple[str, ...]:
        """The arguments of `vllm serve`, but for the limits that a plan always states."""
        options = self.options
        is_async = options.async_scheduling
        values = {
            "--tensor-parallel-size": self.gpus > 1 and self.gpus,
            "--quantization": self.quantizes_at_start and "fp8",
            "--kv-cache-dtype": self.kv_value_bytes == 1 and str(options.kv_dtype or "fp8").lower(),
            "--dtype": options.dtype and options.dtype.lower(),
            "--gpu-memory-utilization": options.gpu_memory_utilization,
            "--max-model-len": options.max_model_len,
            "--mamba-ssm-cache-dtype": options.state_dtype and options.state_dtype.lower(),
            "--speculative-config": self._speculative_config,
        }
        switches = {
            "--async-scheduling": is_async,
            "--no-async-scheduling": is_async is False and self.has_async_by_default,
            "--enforce-eager": options.enforce_eager,
            "--language-model-only": options.language_model_only,
            "--fully-sharded-loras": options.fully_sharded_loras,
            "--specialize-active-lora": options.specialize_active_lora,
        }
        return (
            *(word for flag, value in values.items() if value for word in (flag, str(value))),
            *(("--lora-target-modules", *options.modules) if options.modules else ()),
            *(flag for flag, is_on in switches.items() if is_on),
        )

    @property
    def graph_tokens(self) -> int:
        if self.options.enforce_eager:
            return 0
        if self.release < (0, 10):
            return 512
        is_blackwell = 10 <= self.gpu.capability < 11 and self.release >= (0, 32)
        most_decodes = self.limits.sequences * (1 + self.draft_tokens)
        return min(2 * most_decodes, 1024 if is_blackwell else 512, self.limits.batched_tokens)

    @property
    def _speculative_config(self) -> str | None:
        if (draft := self.drafting) is None:
            return None
        config = {"method": draft.method, "num_speculative_tokens": self.draft_tokens}
        return json.dumps(config | ({"model": draft.files.name} if draft.files else {}))

    def _require_even_split(self) -> None:
        if (heads := self.model.shape.heads) % self.gpus:
            raise InputError(
                f"--tensor-parallel is {self.gpus}, which does not divide the model's {heads} "
                "heads. Give one that does."
            )
