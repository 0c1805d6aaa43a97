"""Profiles and traffic small enough to reason about."""

import numpy as np

from loratwin.core.profile import (
    CalibratedRange,
    EngineSettings,
    LoadCosts,
    MemoryModel,
    ModelShape,
    Profile,
    StepCosts,
)
from loratwin.core.profile.groups import LayerGroups
from loratwin.core.workload import Replay, ShareGptShape

LLAMA = "h100-64gb-llama-3.1-8b"
QWEN = "h100-64gb-qwen-2.5-7b"


def toy_profile(blocks=100, step=None, load=None, **engine):
    """By default every step takes one second and loads are free. `blocks` includes the spare."""
    settings = {"block_tokens": 16, "max_batched_tokens": 256, "max_sequences": 8} | engine
    kv_tokens = blocks * settings["block_tokens"]
    return Profile(
        name="toy",
        origin="made up",
        device="none",
        device_memory_gib=1,
        model=ModelShape(
            name="toy",
            layers=2,
            hidden_size=128,
            intermediate_size=256,
            heads=2,
            kv_heads=2,
            head_size=64,
            vocab_size=1024,
        ),
        engine=EngineSettings(**{"vllm_version": "0.8.5", "max_model_len": kv_tokens} | settings),
        memory=MemoryModel(
            kv_tokens_without_slots=kv_tokens, kv_tokens_per_slot=0, kv_tokens_per_slot_rank=0
        ),
        step=step or StepCosts(base_ms=1000),
        load=load or LoadCosts(),
        request_lengths=ShareGptShape(),
        calibrated=CalibratedRange(max_adapters=8, max_slots=8, max_rank=8, max_rate_per_s=1),
    )


def grouped_profile(blocks, groups, **more):
    """From (kind, count, window_tokens, stretch) rows."""
    groups = tuple(
        LayerGroups(**dict(zip(LayerGroups.model_fields, row, strict=True))) for row in groups
    )
    profile = toy_profile(blocks, **{"max_model_len": 4096} | more).with_changes(
        memory={"groups": groups}
    )
    tokens = (blocks + 0.5) * profile.tokens_per_block
    return profile.with_changes(memory={"kv_tokens_without_slots": tokens})


def replay(*requests, ranks=(8, 8, 8, 8), duration_s=None, **more):
    """From (arrival_s, adapter, prompt_tokens, output_tokens) rows."""
    return Replay(*np.transpose(requests), ranks=ranks, duration_s=duration_s, **more)
