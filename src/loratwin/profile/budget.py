"""What some slots cost, and whether vLLM starts with them."""

import math
from typing import Any, NamedTuple

from loratwin.errors import InputError, require_between, require_whole
from loratwin.profile.estimate import Estimate
from loratwin.profile.memory import MemoryModel, slot_rank
from loratwin.profile.schema import Profile
from loratwin.profile.shapes import shape_of
from loratwin.profile.versions import is_before
from loratwin.workload.requests import MAX_ADAPTERS, MAX_RANK

_GIB = 2**30
_KV_DTYPE_BYTES = {
    "auto": None,
    "float16": 2,
    "bfloat16": 2,
    "fp8": 1,
    "fp8_e4m3": 1,
    "fp8_e5m2": 1,
}
# vLLM allows 1,024 sequences by default on GPUs of the H100's class, and otherwise 256.
_LARGE_GPU_BYTES = 60 * _GIB


class Budget(NamedTuple):
    memory: MemoryModel
    kv_bytes_per_token: int
    max_model_len: int
    block_tokens: int = 16

    @classmethod
    def of_profile(cls, profile: Profile) -> "Budget":
        engine = profile.engine
        token_bytes = profile.model.kv_bytes_per_token
        return cls(profile.memory, token_bytes, engine.max_model_len, engine.block_tokens)

    def figures(self, slots: int, rank: int) -> dict[str, Any]:
        require_whole("--slots", slots, 0, MAX_ADAPTERS)
        require_whole("--rank", rank, 1, MAX_RANK)
        require_whole("max_model_len", self.max_model_len, 2, 2**30)
        memory, max_rank = self.memory, slot_rank(rank)
        slot_tokens = memory.slot_tokens(max_rank)
        kv_tokens = memory.kv_tokens(slots, max_rank, self.block_tokens)
        needed = math.ceil(self.max_model_len / self.block_tokens) * self.block_tokens
        spare_tokens = max(0, memory.kv_tokens_without_slots - needed)
        return {
            "slots": slots,
            "max_lora_rank": max_rank,
            "slot_mib": round(slot_tokens * self.kv_bytes_per_token / 2**20, 1),
            "slots_gib": round(slots * slot_tokens * self.kv_bytes_per_token / _GIB, 3),
            "kv_gib": round(kv_tokens * self.kv_bytes_per_token / _GIB, 3),
            "kv_tokens": kv_tokens,
            "max_model_len": self.max_model_len,
            "starts": kv_tokens >= self.max_model_len,
            "max_slots": min(MAX_ADAPTERS, int(spare_tokens / max(slot_tokens, 1e-12))),
        }


def estimate_from_config(
    config: dict[str, Any],
    name: str,
    gpu_bytes: float,
    vllm_version: str,
    tensor_parallel: int = 1,
    kv_dtype: str = "auto",
    utilisation: float | None = None,
    sequences: int | None = None,
) -> Estimate:
    family = str(config.get("model_type"))
    try:
        # vLLM serves a float32 checkpoint in 16 bits.
        shape = shape_of(config, name).model_copy(update={"dtype_bytes": 2})
    except InputError as error:
        raise InputError(f"{error} (model_type: {family})") from error
    if family.startswith("gemma"):  # tied unless the config says otherwise
        shape = shape.model_copy(
            update={"tied_embeddings": config.get("tie_word_embeddings", True)}
        )
    if config.get("quantization_config"):
        raise InputError(f"{name} is quantised. Measure it with loratwin profile.")
    if kv_dtype not in _KV_DTYPE_BYTES:
        raise InputError(f"--kv-dtype is {kv_dtype!r}. Give one of: {', '.join(_KV_DTYPE_BYTES)}.")
    is_old = is_before(vllm_version, "0.12")
    if utilisation is None:
        utilisation = 0.9 if is_before(vllm_version, "0.32") else 0.92
    if sequences is None:
        sequences = 1024 if gpu_bytes >= _LARGE_GPU_BYTES else 256
    require_between("--gpu-memory in GiB", gpu_bytes / _GIB, 0.1, 10_000)
    require_between("--gpu-memory-utilization", utilisation, 0.01, 1)
    require_whole("--max-num-seqs", sequences, 1, 2**20)
    require_whole("--tensor-parallel", tensor_parallel, 1, 1024)
    kv_bytes = _KV_DTYPE_BYTES[kv_dtype]
    return Estimate(
        shape, family, gpu_bytes, utilisation, sequences, tensor_parallel, kv_bytes, is_old
    )
