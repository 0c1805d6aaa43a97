"""The engine's state at time zero."""

import numpy as np

from loratwin.profile import Profile
from loratwin.profile.step_time import TILE_RANK
from loratwin.twin import rings
from loratwin.twin.queue import NO_HEAD
from loratwin.twin.server import ServerConfig
from loratwin.twin.state import (
    ADAPTER,
    COSTS,
    FINISHED,
    LIMITS,
    OPTIONS,
    REQUEST,
    SCHEDULER,
    STEP,
    TOTALS,
    Engine,
)
from loratwin.workload import Traffic
from loratwin.workload.requests import BATCH_REQUESTS, MAX_DURATION_S

# A run without a duration ends here at the latest, so that an absurd one cannot hang.
_LONGEST_RUN_S = 2.0 * MAX_DURATION_S
_FIRST_LOG_ROWS = 2**17


def usable_blocks(profile: Profile, kv_tokens: int) -> int:
    """vLLM sets one block aside."""
    return kv_tokens // profile.engine.block_tokens - 1


def new_engine(profile: Profile, traffic: Traffic, server: ServerConfig, max_rank: int) -> Engine:
    settings, adapters = profile.engine, len(traffic.ranks)
    blocks = usable_blocks(profile, profile.kv_tokens(server.slots, max_rank))
    cpu_slots = max(adapters, server.slots) if server.cpu_slots is None else server.cpu_slots
    limits = _record(
        LIMITS,
        slots=server.slots,
        cpu_slots=cpu_slots,
        blocks=blocks,
        block_shift=settings.block_tokens.bit_length() - 1,
        batched_tokens=settings.max_batched_tokens,
        sequences=settings.max_sequences,
        open_requests=settings.max_open_requests or 2**62,
        graph_tokens=settings.graph_tokens,
        end_s=traffic.duration_s or _LONGEST_RUN_S,
        async_scheduling=settings.async_scheduling,
        reserve_whole_sequence=settings.reserve_whole_sequence,
        finishing_holds_slot=settings.finishing_holds_slot,
    )
    on_gpu, on_cpu = min(adapters, server.slots), min(adapters, cpu_slots)
    expected_rows = int(1.1 * traffic.expected_requests) + 128
    return Engine(
        limits=limits,
        costs=_costs(profile, traffic, server.slots, max_rank, cpu_slots),
        options=_record(OPTIONS, max_wait_s=np.inf),
        step=_record(STEP),
        scheduler=_record(
            SCHEDULER, free_blocks=blocks, adapters_on_gpu=on_gpu, adapters_on_cpu=on_cpu
        ),
        totals=_record(TOTALS, fewest_free_blocks=blocks),
        requests=np.empty(min(expected_rows, 3 * BATCH_REQUESTS), REQUEST),
        adapters=_adapters(profile, traffic, on_gpu, on_cpu),
        queue_heads=np.full((2, 2 * _power_of_two_above(adapters)), NO_HEAD),
        finishing_at=np.zeros(_power_of_two_above(traffic.longest_output_tokens), np.uint32),
        blocks_due=np.zeros(settings.block_tokens, np.int64),
        finished=np.empty(min(expected_rows, _FIRST_LOG_ROWS), FINISHED),
        all_arrival_s=np.empty(0),
    )


def _costs(
    profile: Profile, traffic: Traffic, slot_count: int, max_rank: int, cpu_slots: int
) -> np.void:
    step, load = profile.step, profile.load
    has_lora, kernel_rank = slot_count > 0, max(max_rank, TILE_RANK)
    any_token_ms = has_lora * step.lora_token_ms + slot_count * step.slot_token_ms
    mean_rank = traffic.ranks.sum() / max(1, len(traffic.ranks))
    # With no spare CPU slot, an adapter evicted from the GPU is dropped from CPU memory too.
    reload_ms = load.from_cpu_ms(mean_rank) + (cpu_slots == slot_count) * load.from_disk_ms(
        mean_rank
    )
    costs_ms = {
        "fixed_s": step.base_ms + has_lora * step.lora_ms + slot_count * step.slot_ms,
        "decode_token_s": step.decode_token_ms + any_token_ms,
        "prefill_token_s": step.prefill_token_ms + any_token_ms,
        "context_token_s": step.context_token_ms,
        "adapter_s": step.adapter_ms + kernel_rank * step.adapter_rank_ms,
        "adapter_token_s": step.adapter_token_ms,
        "small_adapter_s": kernel_rank * step.small_adapter_rank_ms,
        "small_token_s": slot_count * step.small_slot_token_ms,
        "eager_s": step.eager_ms,
        "waiting_s": step.waiting_ms,
        "skipped_s": step.skipped_ms,
        "reload_s": load.reload_factor * reload_ms,
        "frontend_s": step.frontend_ms,
    }
    return _record(COSTS, **{name: cost_ms / 1e3 for name, cost_ms in costs_ms.items()})


def _adapters(profile: Profile, traffic: Traffic, on_gpu: int, on_cpu: int) -> np.ndarray:
    """vLLM activates every adapter as it starts, so both caches begin with the last ones."""
    count = len(traffic.ranks)
    adapters = np.zeros(1 + count + rings.ANCHORS, ADAPTER)
    adapters["cpu_load_s"][1 : count + 1] = profile.load.from_cpu_ms(traffic.ranks) / 1e3
    adapters["disk_load_s"][1 : count + 1] = profile.load.from_disk_ms(traffic.ranks) / 1e3
    adapters["tier"] = rings.DISK
    adapters["idle_after_step"] = -1
    first_on_gpu, first_on_cpu = count + 1 - on_gpu, count + 1 - on_cpu
    idle = {rings.GPU: range(first_on_gpu, count + 1), rings.CPU: range(first_on_cpu, first_on_gpu)}
    for tier, numbers in idle.items():
        anchor = count + 1 + tier
        ring = np.array([anchor, *numbers, anchor])
        adapters["tier"][ring] = tier
        adapters["newer"][ring[:-1]], adapters["older"][ring[1:]] = ring[1:], ring[:-1]
    return adapters


def _record(kind: np.dtype, **values: float) -> np.void:
    return np.array([tuple(values.get(name, 0) for name in kind.names or ())], kind)[0]


def _power_of_two_above(count: int) -> int:
    return 1 << count.bit_length()
