"""A server's step and load costs, as sums of its kernels and of the host's work."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.estimate.architecture import Attention, Linear, Mlp, State
from loratwin.core.estimate.constants import Constants, Overheads
from loratwin.core.estimate.efficiency import Efficiency
from loratwin.core.estimate.gpu_memory import adapter_linears
from loratwin.core.estimate.kernels import compute_ms, experts_touched, memory_ms
from loratwin.core.estimate.layer_groups import state_bytes
from loratwin.core.estimate.quantization import BF16, SPEED_UP, WEIGHT_ONLY
from loratwin.core.estimate.server import Server
from loratwin.core.profile import LoadCosts, StepCosts
from loratwin.core.profile.costs import (
    HostCosts,
    LoraKernelCosts,
    Physics,
    TokenCurve,
    WindowCosts,
)

# A layer's kernels beside its products and attention: two norms, the rotation, the write to the KV
# cache and the activation. Experts add a router, and uncompiled code fuses nothing.
_SMALL_KERNELS, _ROUTER_KERNELS, _UNFUSED_KERNELS = 5, 3, 2
# Tensor cores multiply 32-bit values at half their 16-bit speed.
_FLOAT32_SPEED = 0.5
# Launches from Python for a dense layer, and those that all-reduces and experts add. LoRA adds
# three to each module, which compiling leaves as they are: zeroing a buffer, shrink and expand.
_LAUNCHES, _ALL_REDUCE_LAUNCHES, _EXPERT_LAUNCHES, _LORA_LAUNCHES = 10, 2, 4, 3
# From the paper's H100 runs: vLLM 0.8 loads a tokenizer at an adapter's first request.
_FIRST_USE_MS = 400


class MixerCosts(NamedTuple):
    """Of attention or of recurrent states, in all their layers."""

    launch_ms: float = 0
    request_ms: float = 0
    draft_token_ms: float = 0
    prefill_token_ms: float = 0
    context_token_ms: float = 0
    prefill_pair_ms: float = 0
    # The same two for layers that see only so many tokens.
    window_token_ms: float = 0
    window_pair_ms: float = 0


def step_costs(server: Server, constants: Constants) -> tuple[StepCosts, Physics]:
    overheads, efficiency = constants.overheads, Efficiency(server.gpu, constants, server.release)
    mixers, knots = _mixers(server, efficiency), _knots(server)
    logits_ms, logits_request_ms = _logits(server, efficiency, overheads)
    base_ms = overheads.step_us / 1e3 + mixers.launch_ms + logits_ms
    request_ms, context_ms = mixers.request_ms + logits_request_ms, mixers.context_token_ms
    curve_ms = _curve_ms(server, efficiency, overheads, knots)
    if server.drafting:
        is_ungraphed = server.kv_value_bytes == 1 and server.gpu.capability < 9
        layers_us = is_ungraphed * server.model.depth * overheads.ungraphed_layer_us
        base_ms += (overheads.verify_step_us + layers_us) / 1e3
    if draft := server.draft:
        # Its first pass takes all the step's tokens, and each later one a token of each request.
        passes, own = server.draft_tokens, _mixers(draft, efficiency)
        head_ms, head_request_ms = _logits(draft, efficiency, overheads)
        base_ms += passes * (overheads.draft_pass_us / 1e3 + own.launch_ms + head_ms)
        request_ms += passes * (own.request_ms + head_request_ms)
        context_ms += passes * own.context_token_ms
        requests = np.clip(knots / (1 + passes), 1, server.limits.sequences)
        curve_ms += _curve_ms(draft, efficiency, overheads, knots)
        curve_ms += (passes - 1) * _curve_ms(draft, efficiency, overheads, requests)
    step = StepCosts(
        base_ms=base_ms,
        decode_token_ms=request_ms,
        prefill_token_ms=mixers.prefill_token_ms,
        context_token_ms=context_ms,
        prefill_pair_ms=mixers.prefill_pair_ms,
        frontend_ms=overheads.frontend_ms,
    )
    return step, Physics(
        curve=TokenCurve(
            tokens=tuple(knots.astype(int).tolist()), ms=tuple(curve_ms.round(5).tolist())
        ),
        window=WindowCosts(
            tokens=max(map(_seen_tokens, server.attention)),
            context_token_ms=mixers.window_token_ms,
            prefill_pair_ms=mixers.window_pair_ms,
        ),
        lora=_lora_kernels(server, constants),
        host=_host(server, constants),
    )


def draft_token_ms(server: Server, constants: Constants) -> float:
    efficiency = Efficiency(server.gpu, constants, server.release)
    logits_ms = _logits(server, efficiency, constants.overheads)[1]
    return (
        logits_ms * constants.overheads.verify_slowdown + _mixers(server, efficiency).draft_token_ms
    )


def load_costs(server: Server, constants: Constants) -> LoadCosts:
    linears = server.with_lora(server.linears)
    costs = constants.lora[_timed_version(server)].load_costs(
        linears, adapter_linears(server), server.gpu
    )
    disk = {name: ms * constants.overheads.disk_slowdown for name, ms in costs if "disk" in name}
    first_use_ms = _FIRST_USE_MS * (server.release < (0, 11))
    return costs.model_copy(update=disk | {"first_use_ms": first_use_ms})


def _timed_version(server: Server) -> str:
    return "0.8.5" if server.release < (0, 12) else "0.32.0"


def _lora_kernels(server: Server, constants: Constants) -> LoraKernelCosts:
    version = _timed_version(server)
    costs = constants.lora[version].kernel_costs(
        _multiplied(server.with_lora(server.linears)), server.gpu, is_packed=version != "0.8.5"
    )
    busy = {
        name: ms * constants.overheads.lora_factor for name, ms in costs if "launched" not in name
    }
    return costs.model_copy(update=busy)


def _mixers(server: Server, efficiency: Efficiency) -> MixerCosts:
    costs = [_attention(server, group, efficiency) for group in server.attention]
    costs += [_state(server, state, efficiency) for state in server.states]
    return MixerCosts(*map(sum, zip(*costs, strict=True)))


def _seen_tokens(group: Attention) -> int:
    return group.latent.top_tokens if group.latent else group.window_tokens


def _attention(server: Server, group: Attention, efficiency: Efficiency) -> MixerCosts:
    gpu, latent, kind = server.gpu, group.latent, (min(2, server.kv_value_bytes), group.value_size)
    decode, prefill = efficiency.decode(*kind), efficiency.prefill(*kind)
    read_ms = memory_ms(gpu, group.cached_values * server.kv_value_bytes)
    query_ms = memory_ms(gpu, group.query_width * server.value_bytes)
    pair_ms = compute_ms(gpu, 2 * group.heads * (group.head_size + group.value_size))
    launch_ms, queries = decode.ms(0, 0), 1 + server.draft_tokens
    token_ms = decode.ms(0, read_ms) - launch_ms
    pair_ms = prefill.ms(0, pair_ms / _speed(server)) - prefill.ms(0, 0)
    one_layer = MixerCosts(
        launch_ms,
        request_ms=decode.ms(group.kv_heads, 0) - launch_ms,
        prefill_token_ms=prefill.ms(query_ms, 0) - prefill.ms(0, 0),
    )
    if latent:  # every head works on the whole cached vector, so arithmetic may bind
        work_ms = compute_ms(gpu, 2 * group.heads * (group.cached_values + latent.kv_rank))
        token_ms = efficiency.latent(kind[0]).ms(read_ms, queries * work_ms)
    elif server.drafting:
        token_ms = max(token_ms, queries * pair_ms)
    if not _seen_tokens(group):
        one_layer = one_layer._replace(context_token_ms=token_ms, prefill_pair_ms=pair_ms)
    else:
        one_layer = one_layer._replace(window_token_ms=token_ms, window_pair_ms=pair_ms)
    if latent and latent.top_tokens:  # the index scores every token, in FP8 and on every GPU
        share = latent.index_layers / group.layers
        score_ms = compute_ms(gpu, latent.index_heads * latent.index_size) / prefill.flops_share
        key_ms = memory_ms(gpu, latent.index_size) / decode.bandwidth_share
        one_layer = one_layer._replace(
            context_token_ms=share * max(key_ms, queries * score_ms),
            prefill_pair_ms=share * score_ms,
            window_pair_ms=work_ms / prefill.flops_share,  # its prefills run as its decodes do
        )
    return MixerCosts(*(group.layers * ms for ms in one_layer))


def _state(server: Server, state: State, efficiency: Efficiency) -> MixerCosts:
    """A decode reads its state and writes it back. Each drafted token writes one more."""
    kernel = efficiency.state(state.is_mamba)
    pass_ms = memory_ms(server.gpu, state_bytes(server, state)) / kernel.bandwidth_share
    token_ms = memory_ms(server.gpu, state.convolution_width * server.value_bytes)
    one_layer = kernel.launch_us / 1e3, 2 * pass_ms, pass_ms, kernel.prefill_passes * token_ms
    return MixerCosts(*(state.layers * ms for ms in one_layer))


def _logits(server: Server, efficiency: Efficiency, overheads: Overheads) -> tuple[float, float]:
    """Reading the head's weights, and then each request's product with them and its sampling."""
    shape, gpu = server.model.shape, server.gpu
    roofline, _ = efficiency.product(BF16, has_experts=False)
    weights = shape.vocab_size * shape.hidden_size / server.gpus
    read_ms = memory_ms(gpu, weights * server.value_bytes) / roofline.bandwidth_share
    row_ms = compute_ms(gpu, 2 * weights) / roofline.flops_share
    sampler_ms = memory_ms(gpu, shape.vocab_size * overheads.sampler_bytes_per_logit)
    # Half of the arithmetic hides behind the reading, in batches of usual size.
    return read_ms, row_ms / 2 + sampler_ms / roofline.bandwidth_share


def _knots(server: Server) -> NDArray:
    most = server.limits.batched_tokens
    return np.unique(np.minimum(np.round(2 ** np.arange(0, 20.5, 0.5)), most))


def _curve_ms(
    server: Server, efficiency: Efficiency, overheads: Overheads, tokens: NDArray
) -> NDArray:
    ms = _products(server, efficiency, overheads, tokens)
    ms += _small_kernels(server, efficiency, overheads, tokens)
    if server.gpus > 1:
        size_bytes = tokens * server.model.shape.hidden_size * server.value_bytes
        one_ms = efficiency.all_reduce(server.gpus).ms(size_bytes)
        ms += (2 * server.model.depth + 1) * one_ms * overheads.all_reduce_factor
    return ms


def _multiplied(linears: list[Linear]) -> list[Linear]:
    """A convolution has slots like a linear module, but runs within its state's kernel."""
    return [linear for linear in linears if linear.part != "convolution"]


def _products(
    server: Server, efficiency: Efficiency, overheads: Overheads, tokens: NDArray
) -> NDArray:
    gpu, ms, linears = server.gpu, np.zeros(len(tokens)), iter(_multiplied(server.linears))
    skew = overheads.latent_expert_skew if server.model.kind == "latent" else overheads.expert_skew
    for linear in linears:
        has_experts = linear.experts > 1
        # One kernel of the tables runs both of an expert's products.
        parts = [linear, next(linears)] if has_experts else [linear]
        kernel = server.weights_of(linear).kernel_on(gpu.capability)
        # Marlin runs MXFP4 in dense layers, and ran it on Hopper until 0.12 brought other kernels.
        if kernel == "mxfp4" and (
            not has_experts or (gpu.capability < 10 and server.release < (0, 12))
        ):
            kernel = WEIGHT_ONLY
        roofline, speed_up = efficiency.product(kernel, has_experts)
        speed_up *= _speed(server)
        weights = sum(part.weights for part in parts)
        read_ms = memory_ms(gpu, weights * server.weights_of(linear).bytes_per_weight)
        row_ms = compute_ms(gpu, 2 * weights) / speed_up
        activation_ms = memory_ms(gpu, sum(part.inputs for part in parts) * server.value_bytes)
        if kernel == "mxfp4":
            row_ms *= overheads.mxfp4_slowdown
        elif kernel in SPEED_UP and not (has_experts or server.options.enforce_eager):
            activation_ms *= overheads.unfused_quantization_share
        matrices = experts_touched(tokens, linear.experts, linear.per_token, skew)
        rows = tokens * linear.per_token
        ms += linear.layers * roofline.ms(read_ms, row_ms, rows, matrices, activation_ms)
    return ms


def _small_kernels(
    server: Server, efficiency: Efficiency, overheads: Overheads, tokens: NDArray
) -> NDArray:
    """A norm reads and writes the stream and its residual. An activation moves three values."""
    model, mlps = server.model, server.model.mlps
    dense: list[Mlp] = [mlp for mlp in mlps if mlp.experts == 1]
    kernels = model.depth * (_SMALL_KERNELS + _UNFUSED_KERNELS * server.options.enforce_eager)
    kernels += sum(mlp.layers * _ROUTER_KERNELS for mlp in mlps if mlp.experts > 1)
    kernels += (
        sum(each.layers for each in model.attention if each.latent) * overheads.latent_kernels
    )
    kernels += sum(state.layers for state in model.states) * overheads.state_kernels
    values = 8 * model.depth * model.shape.hidden_size
    values += sum(3 * mlp.layers * mlp.size // server.gpus for mlp in dense)
    values += sum(
        each.layers * (2 * each.query_width + 3 * each.cached_values) for each in server.attention
    )
    token_ms = memory_ms(server.gpu, values * server.value_bytes) / efficiency.bandwidth_share
    return (
        kernels * overheads.small_kernel_us / 1e3
        + overheads.small_kernel_passes * token_ms * tokens
    )


def _host(server: Server, constants: Constants) -> HostCosts:
    overheads, lora = constants.overheads, constants.lora[_timed_version(server)]
    version, layers = server.release, server.model.depth
    piecewise_us = overheads.v1_piecewise_layer_us
    if version < (0, 8):
        step_ms, request_us = overheads.v0_step_ms, overheads.v0_request_us
        layer_us = overheads.eager_layer_us
    elif version < (0, 14):
        step_ms, request_us = overheads.v1_step_ms, overheads.v1_request_us
        layer_us = overheads.v1_compiled_layer_us
    else:
        step_ms, request_us = overheads.async_step_ms, overheads.async_request_us
        layer_us = overheads.async_compiled_layer_us
        piecewise_us = overheads.async_piecewise_layer_us
    piecewise_ms = layers * piecewise_us / 1e3
    if server.options.enforce_eager:
        layer_us = overheads.eager_layer_us
    more = _ALL_REDUCE_LAUNCHES * (server.gpus > 1) + _EXPERT_LAUNCHES * server.model.has_experts
    eager_ms = layers * layer_us * (1 + more / _LAUNCHES) / 1e3
    # A state's prefill is launched from Python, and so is each pass of a draft.
    state_ms = sum(state.layers for state in server.states) * overheads.state_launch_us / 1e3
    draft_ms = bool(server.draft) * server.draft_tokens * overheads.draft_launch_us / 1e3
    if server.draft and server.options.enforce_eager:
        draft_ms += server.draft_tokens * server.draft.model.depth * layer_us / 1e3
    # The old engine has graphs for decodes alone. The new one has whole ones for them from 0.11.
    modules = sum(linear.layers for linear in server.with_lora(server.linears))
    return HostCosts(
        step_ms=step_ms,
        request_ms=request_us / 1e3,
        adapter_ms=lora.lookup_us * overheads.lookup_slowdown / 1e3,
        listed_adapter_ms=lora.listed_adapter_us * overheads.lookup_slowdown / 1e3,
        batch_change_ms=overheads.batch_change_ms,
        unhidden_ms=overheads.unhidden_ms,
        batch_change_token_ms=overheads.batch_change_token_us / 1e3,
        decode_launch_ms=piecewise_ms * ((0, 8) <= version < (0, 11)) + draft_ms,
        mixed_launch_ms=(eager_ms if version < (0, 8) else piecewise_ms) + state_ms + draft_ms,
        eager_launch_ms=eager_ms + state_ms + draft_ms,
        lora_launch_ms=modules * _LORA_LAUNCHES / _LAUNCHES * overheads.eager_layer_us / 1e3,
        intake_ms=overheads.intake_ms,
        intake_token_ms=overheads.intake_token_us / 1e3,
    )


def _speed(server: Server) -> float:
    return _FLOAT32_SPEED if server.value_bytes == 4 else 1
