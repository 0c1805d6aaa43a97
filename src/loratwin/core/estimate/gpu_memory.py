"""GPU memory from a model's shape alone. All sizes are for one GPU.

Weights, slots and KV bytes are arithmetic. What vLLM keeps for itself is an estimate, whose
constants were read off public start-up logs: `docs/estimates.md` has its error.
"""

import math
from typing import NamedTuple

from loratwin.core.estimate.architecture import Linear
from loratwin.core.estimate.layer_groups import kv_layout
from loratwin.core.estimate.server import Server
from loratwin.core.profile import MemoryModel
from loratwin.core.profile.memory import SlotTensors

GIB = 2**30
# Libraries' workspaces and loaded code. Before 0.9, vLLM also counted its allocator's gaps.
_FIXED_GIB, _FIXED_GIB_BEFORE_0_9, _LORA_GIB_BEFORE_0_9 = 0.36, 0.7, 0.25
_NVLINK_BUFFERS_GIB, _NVLINK_BUFFERS_GIB_BEFORE_0_17 = 1.85, 0.35
# One set of CUDA graphs, which counts from 0.21. LoRA adds a second set.
_GRAPHS_GIB = 0.59
# The sampler's trial run takes this much for each logit of `max_num_seqs` sequences: by sorting
# them, with FlashInfer's or Triton's kernels, and in the model runner of 0.32.
_SORTING_BYTES, _KERNEL_BYTES, _NEW_RUNNER_BYTES = 37.2, 14.4, 5.0
_CHECKING_BYTES = 7  # more, for checking drafts
# The extensible KV cache leaves the CUDA context, and a margin that grows with the activations.
_CONTEXT_GIB, _LEAST_MARGIN_GIB, _MARGIN_SHARE = 0.5, 1.0, 0.75
# A real start is within this of the estimate, and its first compilation can cost more.
_USUAL_ERROR_GIB, _COLD_COMPILE_GIB = 0.5, 1.0
# Before 0.12, each slot with embeddings has three buffers for this many added tokens.
_EXTRA_TOKENS, _EXTRA_TOKEN_BUFFERS = 256, 3
# These families take LoRA on their embeddings and lm_head. Before 0.35, each slot has room for it.
_EMBEDDING_SLOTS_FROM = {
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral", "phi3", "phimoe"), (0, 0)),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "cohere", "nemotron_h"), (0, 0)),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"), (0, 16)),
}


class Doubt(NamedTuple):
    """How much less, and how much more, KV cache a real start may have."""

    less_gib: float
    more_gib: float


def weight_bytes(server: Server) -> float:
    model, shape = server.model, server.model.shape
    layers = sum(
        linear.layers * linear.experts * _stored_bytes(server, linear) for linear in server.linears
    )
    embeddings = shape.vocab_size * shape.hidden_size * model.vocabulary_tables
    routers = sum(mlp.layers * mlp.experts for mlp in model.mlps if mlp.experts > 1)
    whole = model.rotary_values + routers * shape.hidden_size
    own = layers + ((embeddings + model.tower_weights) / server.gpus + whole) * server.value_bytes
    return own + (weight_bytes(server.draft) if server.draft else 0)


def _stored_bytes(server: Server, linear: Linear) -> float:
    """Of one layer's module, or of one expert. MXFP4's kernels pad both of its sides."""
    kind, weights = server.weights_of(linear), linear.weights
    if kind.name == "mxfp4" and linear.experts > 1:
        hidden, multiple = server.model.shape.hidden_size, 128 if server.release >= (0, 12) else 64
        size = linear.inputs if linear.has_split_inputs else linear.outputs[0]
        weights = weights // (hidden * size) * _round_up(hidden, 256) * _round_up(size, multiple)
    return weights * kind.bytes_per_weight


def working_bytes(server: Server) -> float:
    """All that is neither weights, slots nor KV cache, within the share that vLLM may use."""
    version = server.release
    fixed_gib = _graphs_gib(server) + (_FIXED_GIB_BEFORE_0_9 if _is_0_8(server) else _FIXED_GIB)
    if server.gpus > 1 and server.gpu.nvlink_gb_s:
        fixed_gib += _NVLINK_BUFFERS_GIB if version >= (0, 17) else _NVLINK_BUFFERS_GIB_BEFORE_0_17
    peak_bytes = _peak_bytes(server, _bytes_per_logit(version))
    if server.sizes_kv_cache_last:
        reserve_gib = _CONTEXT_GIB + max(_LEAST_MARGIN_GIB, _MARGIN_SHARE * peak_bytes / GIB)
        fixed_gib += max(0, reserve_gib - (1 - server.utilisation) * server.gpu.memory_gib)
    return fixed_gib * GIB + peak_bytes + _expert_workspace_bytes(server)


def doubt(server: Server) -> Doubt:
    less_gib = _USUAL_ERROR_GIB + _COLD_COMPILE_GIB * (not server.options.enforce_eager)
    more_gib = _USUAL_ERROR_GIB
    if server.release < (0, 17):  # the sampler then depended on whether FlashInfer was installed
        usual = _peak_bytes(server, _bytes_per_logit(server.release))
        less_gib += (_peak_bytes(server, _SORTING_BYTES) - usual) / GIB
        more_gib += (usual - _peak_bytes(server, _KERNEL_BYTES)) / GIB
    return Doubt(less_gib, more_gib)


def memory_model(server: Server) -> MemoryModel:
    (groups, _, token_bytes), shape = kv_layout(server), server.model.shape
    free_bytes = server.gpu.memory_gib * GIB * server.utilisation
    free_bytes -= weight_bytes(server) + working_bytes(server)
    bytes_per_rank = float(sum(layers * size for layers, size in _tensor_sizes(server)))
    embedding_values = _embedding_values(server, server.gpus)
    bytes_per_rank += embedding_values * server.value_bytes
    extra_values = _EXTRA_TOKEN_BUFFERS * _EXTRA_TOKENS * shape.hidden_size
    has_extra_tokens = embedding_values and server.release < (0, 12)
    lora_gib = _graphs_gib(server) + _LORA_GIB_BEFORE_0_9 * _is_0_8(server)
    return MemoryModel(
        kv_tokens_without_slots=max(1e-9, free_bytes / token_bytes),
        kv_tokens_for_lora=lora_gib * GIB / token_bytes,
        kv_tokens_per_slot=has_extra_tokens * extra_values * server.value_bytes / token_bytes,
        kv_tokens_per_slot_rank=bytes_per_rank / token_bytes,
        slot_tensors=slot_tensors(server),
        groups=groups,
    )


def slot_tensors(server: Server) -> SlotTensors:
    layers = round(server.model.depth)
    return SlotTensors(
        layers=layers,
        bytes_per_slot_rank=tuple(size for n, size in _tensor_sizes(server) if 2 * n > layers),
        kv_bytes_per_token=kv_layout(server).bytes_per_token,
    )


def pinned_bytes_per_rank(linears: list[Linear], value_bytes: int, gpus: int) -> float:
    """Every worker pins whole adapters, and torch rounds each tensor up to a power of two."""
    return gpus * sum(
        linear.layers * linear.experts * (1 << (width * value_bytes - 1).bit_length())
        for linear in linears
        for output in linear.outputs
        for width in (linear.inputs, output)
    )


def adapter_linears(server: Server) -> list[Linear]:
    """The modules of a whole adapter, before it is split over the GPUs."""
    return server.with_lora(server.model.linears())


def _tensor_sizes(server: Server) -> list[tuple[int, int]]:
    """Each tensor's layers, and its bytes for a slot of rank 1, in the order of allocation."""
    shards = server.gpus if server.options.fully_sharded_loras else 1
    tensors = []
    for linear in server.with_lora(server.linears):
        a_shards, b_shards = (1, shards) if linear.has_split_inputs else (shards, 1)
        widths = [linear.inputs // a_shards] * len(linear.outputs)
        widths += [output // b_shards for output in linear.outputs]
        size = linear.experts * server.value_bytes
        tensors += [(linear.layers, max(1, width) * size) for width in widths]
    return tensors


def takes_embeddings(server: Server) -> bool:
    return server.release >= _EMBEDDING_SLOTS_FROM.get(server.model.family, (9, 9))


def _embedding_values(server: Server, gpus: int) -> float:
    """For a slot of rank 1. The head's B matrix and nothing else is split over the GPUs."""
    shape = server.model.shape
    if not takes_embeddings(server) or (server.release >= (0, 35) and not server.options.modules):
        return 0
    embedding = server.has_lora_on("embed_tokens") * (shape.vocab_size + shape.hidden_size)
    return embedding + server.has_lora_on("lm_head") * (shape.vocab_size / gpus + shape.hidden_size)


def _is_0_8(server: Server) -> bool:
    return server.release[:2] == (0, 8)


def _graphs_gib(server: Server) -> float:
    return _GRAPHS_GIB * (server.release >= (0, 21) and not server.options.enforce_eager)


def _bytes_per_logit(version: tuple[int, ...]) -> float:
    if version < (0, 8) or (0, 11) <= version < (0, 17):
        return _SORTING_BYTES
    return _KERNEL_BYTES if version < (0, 32) else _NEW_RUNNER_BYTES


def _peak_bytes(server: Server, bytes_per_logit: float) -> float:
    """The largest of a full step's activations, an image's and the sampler's."""
    limits, shape = server.limits, server.model.shape
    widest = max(mlp.size * mlp.per_token for mlp in server.model.mlps) / server.gpus
    activations = 3 * (widest + shape.hidden_size) * server.value_bytes * limits.batched_tokens
    logits, image = (
        shape.vocab_size * limits.sequences,
        server.model.tower_activations / server.gpus,
    )
    checking = _CHECKING_BYTES * logits * bool(server.drafting)
    return max(activations, image * server.value_bytes, bytes_per_logit * logits) + checking


def _expert_workspace_bytes(server: Server) -> float:
    """The experts' kernels keep two buffers with a row for each token and chosen expert."""
    if server.weights.name == "mxfp4":
        return 0
    rows = server.limits.batched_tokens * server.value_bytes
    hidden = server.model.shape.hidden_size
    return max(
        (mlp.experts > 1) * rows * mlp.per_token * 2 * max(hidden, mlp.size / server.gpus)
        for mlp in server.model.mlps
    )


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
