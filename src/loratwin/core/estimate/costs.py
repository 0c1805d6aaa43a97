"""A server's step and load costs, as sums of its kernels and of the host's work."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.estimate.architecture import Attention, Mlp
from loratwin.core.estimate.constants import Constants, Overheads
from loratwin.core.estimate.efficiency import Efficiency
from loratwin.core.estimate.gpu_memory import adapter_linears
from loratwin.core.estimate.kernels import compute_ms, experts_touched, memory_ms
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


class AttentionCosts(NamedTuple):
    launch_ms: float = 0
    request_ms: float = 0
    context_token_ms: float = 0
    prefill_token_ms: float = 0
    prefill_pair_ms: float = 0


def step_costs(server: Server, constants: Constants) -> tuple[StepCosts, Physics]:
    overheads, efficiency = constants.overheads, Efficiency(server.gpu, constants, server.release)
    groups = {group: _attention(server, group, efficiency) for group in server.attention}
    attention = AttentionCosts(*map(sum, zip(*groups.values(), strict=True)))
    full, window = AttentionCosts(), WindowCosts()
    for group, costs in groups.items():
        if group.window_tokens:
            window = WindowCosts(
                tokens=group.window_tokens,
                context_token_ms=costs.context_token_ms,
                prefill_pair_ms=costs.prefill_pair_ms,
            )
        else:
            full = costs
    logits_ms, logits_request_ms = _logits(server, efficiency, overheads)
    step = StepCosts(
        base_ms=overheads.step_us / 1e3 + attention.launch_ms + logits_ms,
        decode_token_ms=attention.request_ms + logits_request_ms,
        prefill_token_ms=attention.prefill_token_ms,
        context_token_ms=full.context_token_ms,
        prefill_pair_ms=full.prefill_pair_ms,
        frontend_ms=overheads.frontend_ms,
    )
    return step, Physics(
        curve=_curve(server, efficiency, overheads),
        window=window,
        lora=_lora_kernels(server, constants),
        host=_host(server, constants),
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
        server.with_lora(server.linears), server.gpu, is_packed=version != "0.8.5"
    )
    busy = {
        name: ms * constants.overheads.lora_factor for name, ms in costs if "launched" not in name
    }
    return costs.model_copy(update=busy)


def _attention(server: Server, group: Attention, efficiency: Efficiency) -> AttentionCosts:
    gpu, kind = server.gpu, (min(2, server.kv_value_bytes), group.head_size)
    decode, prefill = efficiency.decode(*kind), efficiency.prefill(*kind)
    token_ms = memory_ms(gpu, 2 * group.kv_width * server.kv_value_bytes)
    query_ms = memory_ms(gpu, group.query_width * server.value_bytes)
    pair_ms = compute_ms(gpu, 4 * group.query_width) / _speed(server)
    launch_ms = decode.ms(0, 0)
    one_layer = (
        launch_ms,
        decode.ms(group.kv_heads, 0) - launch_ms,
        decode.ms(0, token_ms) - launch_ms,
        prefill.ms(query_ms, 0) - prefill.ms(0, 0),
        prefill.ms(0, pair_ms) - prefill.ms(0, 0),
    )
    return AttentionCosts(*(group.layers * ms for ms in one_layer))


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


def _curve(server: Server, efficiency: Efficiency, overheads: Overheads) -> TokenCurve:
    most = server.engine.max_batched_tokens
    knots = np.unique(np.minimum(np.round(2 ** np.arange(0, 20.5, 0.5)), most))
    layers, hidden = server.model.shape.layers, server.model.shape.hidden_size
    ms = _products(server, efficiency, overheads, knots)
    ms += _small_kernels(server, efficiency, overheads, knots)
    if server.gpus > 1:
        one_ms = efficiency.all_reduce(server.gpus).ms(knots * hidden * server.value_bytes)
        ms += (2 * layers + 1) * one_ms * overheads.all_reduce_factor
    return TokenCurve(tokens=tuple(knots.astype(int).tolist()), ms=tuple(ms.round(5).tolist()))


def _products(
    server: Server, efficiency: Efficiency, overheads: Overheads, tokens: NDArray
) -> NDArray:
    gpu, ms, linears = server.gpu, np.zeros(len(tokens)), iter(server.linears)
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
        matrices = experts_touched(tokens, linear.experts, linear.per_token, overheads.expert_skew)
        rows = tokens * linear.per_token
        ms += linear.layers * roofline.ms(read_ms, row_ms, rows, matrices, activation_ms)
    return ms


def _small_kernels(
    server: Server, efficiency: Efficiency, overheads: Overheads, tokens: NDArray
) -> NDArray:
    """A norm reads and writes the stream and its residual. An activation moves three values."""
    shape, mlps = server.model.shape, server.model.mlps
    dense: list[Mlp] = [mlp for mlp in mlps if mlp.experts == 1]
    kernels = shape.layers * (_SMALL_KERNELS + _UNFUSED_KERNELS * server.options.enforce_eager)
    kernels += sum(mlp.layers * _ROUTER_KERNELS for mlp in mlps if mlp.experts > 1)
    values = 8 * shape.layers * shape.hidden_size
    values += sum(3 * mlp.layers * mlp.size // server.gpus for mlp in dense)
    values += sum(
        each.layers * (2 * each.query_width + 6 * each.kv_width) for each in server.attention
    )
    token_ms = memory_ms(server.gpu, values * server.value_bytes) / efficiency.bandwidth_share
    return (
        kernels * overheads.small_kernel_us / 1e3
        + overheads.small_kernel_passes * token_ms * tokens
    )


def _host(server: Server, constants: Constants) -> HostCosts:
    overheads, lora = constants.overheads, constants.lora[_timed_version(server)]
    version, layers = server.release, server.model.shape.layers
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
        decode_launch_ms=piecewise_ms * ((0, 8) <= version < (0, 11)),
        mixed_launch_ms=eager_ms if version < (0, 8) else piecewise_ms,
        eager_launch_ms=eager_ms,
        lora_launch_ms=modules * _LORA_LAUNCHES / _LAUNCHES * overheads.eager_layer_us / 1e3,
        intake_ms=overheads.intake_ms,
        intake_token_ms=overheads.intake_token_us / 1e3,
    )


def _speed(server: Server) -> float:
    return _FLOAT32_SPEED if server.value_bytes == 4 else 1
