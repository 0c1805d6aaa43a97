"""GPU memory from a model's shape alone, for when there is no profile.

Weights, slots and KV bytes are arithmetic. What vLLM keeps for itself is an estimate.
"""

import math
from dataclasses import dataclass

from loratwin.errors import InputError
from loratwin.profile.memory import MemoryModel
from loratwin.profile.shapes import ModelShape, weight_bytes

_GIB = 2**30
# Fitted to vLLM 0.8.5 on an H100, in starts with no slot or one, at 50 to 2,048 sequences.
_LEAST_WORKING_BYTES, _FIXED_WORKING_BYTES, _LORA_WORKING_BYTES = 1.25 * _GIB, 0.75 * _GIB, _GIB / 4
_SAMPLER_BYTES_PER_LOGIT = 14.2
# In vLLM 0.8, each slot of a Llama has three buffers for this many added tokens.
_EXTRA_TOKENS, _EXTRA_TOKEN_BUFFERS = 256, 3

# How each family lays out the matrices of a layer.
_SEPARATE, _FUSED, _UNGATED = "separate", "fused", "ungated"
_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "qwen2", "qwen3"), _SEPARATE),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), _SEPARATE),
    "phi3": _FUSED,
    "phi": _UNGATED,
}


@dataclass(frozen=True)
class Estimate:
    """All sizes are for one GPU."""

    shape: ModelShape
    family: str
    gpu_bytes: float
    utilisation: float
    sequences: int
    tensor_parallel: int = 1
    kv_dtype_bytes: int | None = None
    # vLLM 0.8 also gives the embeddings and lm_head of a Llama a place in each slot.
    slots_hold_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.family not in _FAMILIES:
            raise InputError(
                f"{self.shape.name} is of type {self.family!r}, whose memory loratwin cannot "
                f"compute. It knows: {', '.join(_FAMILIES)}. Measure it with loratwin profile."
            )
        if self.shape.heads % self.tensor_parallel:
            raise InputError(
                f"--tensor-parallel is {self.tensor_parallel}, which does not divide the model's "
                f"{self.shape.heads} heads. Give one that does."
            )

    @property
    def weight_bytes(self) -> float:
        is_gated = _FAMILIES[self.family] != _UNGATED
        return weight_bytes(self.shape, is_gated) / self.tensor_parallel

    @property
    def working_bytes(self) -> float:
        sampler = _SAMPLER_BYTES_PER_LOGIT * self.shape.vocab_size * self.sequences
        return max(_LEAST_WORKING_BYTES, _FIXED_WORKING_BYTES + sampler) + _LORA_WORKING_BYTES

    @property
    def kv_bytes_per_token(self) -> int:
        value_bytes = self.kv_dtype_bytes or self.shape.dtype_bytes
        return 2 * self.shape.layers * self._kv_width * value_bytes

    def memory_model(self) -> MemoryModel:
        shape, token_bytes = self.shape, self.kv_bytes_per_token
        free_bytes = self.gpu_bytes * self.utilisation - self.weight_bytes - self.working_bytes
        values_per_rank, values_per_slot = shape.layers * self._lora_values_per_layer(), 0.0
        if self.slots_hold_embeddings and self.family in ("llama", "mistral", "phi3"):
            values_per_rank += (shape.vocab_size + shape.hidden_size) * (
                1 + 1 / self.tensor_parallel
            )
            values_per_slot = _EXTRA_TOKEN_BUFFERS * _EXTRA_TOKENS * shape.hidden_size
        return MemoryModel(
            kv_tokens_without_slots=max(1e-9, free_bytes / token_bytes),
            kv_tokens_per_slot=values_per_slot * shape.dtype_bytes / token_bytes,
            kv_tokens_per_slot_rank=values_per_rank * shape.dtype_bytes / token_bytes,
        )

    @property
    def _kv_width(self) -> int:
        return math.ceil(self.shape.kv_heads / self.tensor_parallel) * self.shape.head_size

    def _lora_values_per_layer(self) -> float:
        """Σ(in + out) over the linear layers. Tensor parallelism splits all but the hidden side."""
        shape, layout = self.shape, _FAMILIES[self.family]
        mlp_matrices = 2 if layout == _UNGATED else 3
        # vLLM packs q, k and v, and gate and up, but each keeps its own LoRA unless fused on disk.
        hidden_sides = {_SEPARATE: 7, _FUSED: 4, _UNGATED: 6}[layout]
        split = 2 * shape.heads * shape.head_size + mlp_matrices * shape.intermediate_size
        return hidden_sides * shape.hidden_size + split / self.tensor_parallel + 2 * self._kv_width
