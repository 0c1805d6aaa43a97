"""A plan held against its log through the public twin alone, sharing no code with the planner."""

from dataclasses import replace

import numpy as np

from loratwin import Replay, ServerConfig, router, simulate_fleet
from loratwin.paper.studies.logs import Mix

LEAST_REQUESTS = 300


def uneven_log(profile, seed, rate_per_s=14, duration_s=360):
    """Two phases with different popular adapters, bursty gaps, and a tail of long prompts."""
    generator, half_s = np.random.default_rng(seed), duration_s / 2
    adapters = int(generator.integers(10, 60))
    first, second = (
        Mix(adapters, rate_per_s * share, zipf, (8, 16, 32), gap_cv).log(profile, half_s, draw)
        for share, zipf, gap_cv, draw in [(1, 1.3, 1.0, seed), (0.7, 0.2, 2.0, seed + 100)]
    )
    later = second.requests._replace(arrival_s=second.requests.arrival_s + half_s)
    requests = type(later)(*map(np.concatenate, zip(first.requests, later, strict=True)))
    longer = np.minimum(1 + generator.pareto(2.0, len(requests.adapter)), 15)
    prompt_tokens = (requests.prompt_tokens * longer).astype(np.int32)
    return replace(
        first, requests=requests._replace(prompt_tokens=prompt_tokens), span_s=duration_s
    )


def replayed(plan, profile, log, load=1.0, lost=None, seed=12345):
    """The finished requests, routed as the plan says, without the server `lost`."""
    gpus = [gpu for number, gpu in enumerate(plan.gpus) if number != lost]
    servers = [
        ServerConfig(
            g.max_loras, g.max_cpu_loras, g.max_lora_rank, g.max_model_len, cold_start=False
        )
        for g in gpus
    ]
    shares = [dict(zip(gpu.adapters, gpu.weights, strict=True)) for gpu in gpus]
    weights = [[share.get(name, 0) for share in shares] for name in log.names]
    rule = router("weights", weights=weights, seed=seed)
    if plan.layout == "pool":
        rule = router(plan.router, seed=seed)
    traffic = Replay.of(log.requests._replace(arrival_s=log.requests.arrival_s / load), log.ranks)
    requests = simulate_fleet(profile, traffic, servers, rule).requests
    assert len(requests) == len(log.requests.adapter)
    return requests


def worst_ratio(plan, profile, log, **replay):
    """Of a latency to its target, in stretches half a stretch apart.

    The log is replayed as logged, and with a clock that is faster by half the headroom.
    """
    ratios = []
    for load in (1, 1 + plan.target.headroom / 2):
        requests = replayed(plan, profile, log, load, **replay)
        arrival_s, length_s = requests["arrival_s"] * load, plan.stretch_s
        starts_s = np.arange(0, log.span_s - length_s, length_s / 2)
        windows = [requests[(arrival_s >= s) & (arrival_s < s + length_s)] for s in starts_s]
        for window in [requests, *(w for w in windows if len(w) >= LEAST_REQUESTS)]:
            ratios.append(np.quantile(window["ttft_ms"], 0.99) / plan.target.ttft_ms)
            ratios.append(np.nanmean(window["tpot_ms"]) / plan.target.tpot_ms)
    return max(ratios)
