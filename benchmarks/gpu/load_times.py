"""Time what the host sends to the GPU for LoRA: adapters, and each step's metadata."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from shapes import MIB, RANKS, Model, Step
from timing import Row, host_and_total_ms, queued_gpu_ms
from vllm_lora import Vllm


def set_loras(layers: list[tuple[Any, tuple[Any, ...]]]) -> None:
    for layer, weights in layers:
        layer.set_lora(1, *weights)


def reset_loras(layers: list[tuple[Any, tuple[Any, ...]]]) -> None:
    for layer, _ in layers:
        layer.reset_lora(1)


def measure_loads(vllm: Vllm, model: Model) -> Iterator[Row]:
    """Copy a whole adapter from pinned memory into a slot."""
    projections = model.projections * model.layers
    for rank in RANKS:
        weights = [vllm.pinned_weights(projection, rank) for projection in projections]
        for max_rank in sorted({rank, max(rank, 32), max(RANKS)}):
            slots = [vllm.new_layer(projection, 2, max_rank) for projection in projections]
            layers = list(zip(slots, weights, strict=True))
            row = {"rank": rank, "max_rank": max_rank, "size_mib": model.adapter_bytes(rank) / MIB}
            row |= host_and_total_ms(functools.partial(set_loras, layers), repeats=9)
            # CUDA's launch queue cannot hold a whole adapter's calls, so they go in parts.
            parts = [layers[start : start + 32] for start in range(0, len(layers), 32)]
            row["gpu_ms"] = sum(queued_gpu_ms(functools.partial(set_loras, p)) for p in parts)
            reset = host_and_total_ms(functools.partial(reset_loras, layers), repeats=9)
            yield row | {"reset_host_ms": reset["host_ms"]}


def measure_pinning(vllm: Vllm, model: Model) -> Iterator[Row]:
    """The host memory that one more pinned adapter takes, by torch's count and by the system's."""

    def used_mib() -> tuple[float, float]:
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return pinned / MIB, psutil.Process().memory_info().rss / MIB

    projections = model.projections * model.layers
    for rank in (8, 16, 24, 32, 64):
        torch._C._host_emptyCache()
        adapters = [[vllm.pinned_weights(p, rank) for p in projections]]
        before = used_mib()
        adapters += [[vllm.pinned_weights(p, rank) for p in projections] for _ in range(2)]
        pinned, resident = ((new - old) / 2 for new, old in zip(used_mib(), before, strict=True))
        del adapters
        size = model.adapter_bytes(rank) / MIB
        yield {"rank": rank, "size_mib": size, "pinned_mib": pinned, "resident_mib": resident}


def measure_metadata(vllm: Vllm) -> Iterator[Row]:
    """The wrapper's `update_metadata`, which runs before each step whose batch has changed."""
    for slots, tokens in itertools.product((1, 16, 128, 384), (1, 32, 128, 512, 2048, 8192)):
        wrapper = vllm.new_wrapper(slots)
        for adapters in (0, min(slots, tokens)):
            ids = Step(slots, 0, tokens, adapters).token_ids
            work = functools.partial(vllm.set_batch, wrapper, ids, ids[:256])
            row = {"slots": slots, "tokens": tokens, "adapters": adapters}
            yield row | host_and_total_ms(work, repeats=15)
