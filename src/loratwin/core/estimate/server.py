"""The settings of a vLLM server, with each version's defaults filled in."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from loratwin.core.errors import InputError, require_between, require_whole
from loratwin.core.estimate.architecture import Architecture, Attention, Linear, read_architecture
from loratwin.core.estimate.gpus import Gpu
from loratwin.core.estimate.model_files import ModelFiles
from loratwin.core.estimate.quantization import (
    UNQUANTIZED,
    WeightType,
    stored_type,
    stores_fp8_kv_cache,
    weight_type,
)
from loratwin.core.profile import EngineSettings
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
}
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

    def __init__(self, gpu: Gpu, files: ModelFiles, options: Options) -> None:
        self.gpu, self.options, self.gpus = gpu, options, options.tensor_parallel
        self.model: Architecture = read_architecture(files.config, files.name)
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
    def engine(self) -> EngineSettings:
        options, version = self.options, self.release
        batched_tokens, sequences = default_limits(
            version, self.gpu.label, self.gpu.memory_gib, self.max_model_len
        )
        batched_tokens = options.max_num_batched_tokens or batched_tokens
        sequences = min(options.max_num_seqs or sequences, batched_tokens)
        is_async = options.async_scheduling
        return EngineSettings(
            vllm_version=self.vllm_version,
            block_tokens=64 if version >= (0, 34) else 16,
            max_batched_tokens=batched_tokens,
            max_sequences=sequences,
            max_model_len=self.max_model_len,
            graph_tokens=self._graph_tokens(sequences, batched_tokens),
            async_scheduling=has_async_by_default(self.vllm_version)
            if is_async is None
            else is_async,
            reserve_whole_sequence=version >= (0, 19),
            prefix_caching=version >= (0, 8),
            specialize_active_lora=options.specialize_active_lora,
            skips_lora_without_adapters=version >= (0, 12) or options.enforce_eager,
        )

    @cached_property
    def attention(self) -> list[Attention]:
        return [group.on_one_of(self.gpus) for group in self.model.attention]

    @cached_property
    def linears(self) -> list[Linear]:
        return self.model.linears(self.gpus)

    def weights_of(self, linear: Linear) -> WeightType:
        """In a mixture of experts, MXFP4 is for the experts alone."""
        is_spared = self.weights.name == "mxfp4" and self.model.has_experts and linear.experts == 1
        if is_spared or self.weights is UNQUANTIZED:
            return UNQUANTIZED._replace(bytes_per_weight=self.value_bytes)
        return self.weights

    def has_lora_on(self, module: str) -> bool:
        chosen = {PACKED_MODULES[name] for name in self.options.modules}
        return not chosen or module in chosen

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
        options, batched_tokens = self.options, self.engine.max_batched_tokens
        for name, last in _LAST_WITHOUT.items():
            if getattr(options, name) and self.release[:2] <= last:
                flag = name.replace("_", "-")
                return f"vLLM {self.vllm_version} has no --{flag}. Leave it out, or upgrade."
        if (options.max_num_seqs or 0) > batched_tokens:
            return (
                f"--max-num-seqs {options.max_num_seqs:,} is over max_num_batched_tokens, "
                f"{batched_tokens:,}. Lower the one or raise the other."
            )
        if str(options.dtype).lower() == "bfloat16" and self.gpu.capability < 8:
            return f"{self.gpu.name} has no bfloat16. Give --dtype float16."
        sizes = [("vocabulary", shape.vocab_size + -shape.vocab_size % 64)]  # as vLLM pads it
        sizes += [("MLP's size", mlp.size) for mlp in self.model.mlps]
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
        }
        switches = {
            "--async-scheduling": is_async,
            "--no-async-scheduling": is_async is False and has_async_by_default(self.vllm_version),
            "--enforce-eager": options.enforce_eager,
            "--fully-sharded-loras": options.fully_sharded_loras,
            "--specialize-active-lora": options.specialize_active_lora,
        }
        return (
            *(word for flag, value in values.items() if value for word in (flag, str(value))),
            *(("--lora-target-modules", *options.modules) if options.modules else ()),
            *(flag for flag, is_on in switches.items() if is_on),
        )

    def _graph_tokens(self, sequences: int, batched_tokens: int) -> int:
        if self.options.enforce_eager:
            return 0
        if self.release < (0, 10):
            return 512
        is_blackwell = 10 <= self.gpu.capability < 11 and self.release >= (0, 32)
        return min(2 * sequences, 1024 if is_blackwell else 512, batched_tokens)

    def _require_even_split(self) -> None:
        if (heads := self.model.shape.heads) % self.gpus:
            raise InputError(
                f"--tensor-parallel is {self.gpus}, which does not divide the model's {heads} "
                "heads. Give one that does."
            )
