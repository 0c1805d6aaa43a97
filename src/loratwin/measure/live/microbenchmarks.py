"""Micro-benchmarks. Each shapes the traffic; the step log says what every step really held."""

from itertools import cycle, islice
from typing import Any

import pandas as pd

from loratwin.measure.live.bench import Bench
from loratwin.measure.live.client import Call
from loratwin.measure.live.start_plan import Adapter

Tables = dict[str, list[dict[str, Any]]]

_SHORT_PROMPT_TOKENS = 8
_LONG_PROMPT_TOKENS = 768
_PREFILL_TOKENS = (32, 128, 400, 1000, 2000, 4000)
_PREFILL_REPEATS = 5
_LEAST_LONG_TOKENS = 4096
# Long prompts end this far short of a full chunk, which leaves room for a decode beside them.
_CHUNK_SLACK_TOKENS = 64
# The KV cache that a long prompt leaves to that decode.
_DECODE_ROOM_TOKENS = 1024
# Enough decode steps after a prompt for some to have like neighbours.
_SETTLING_STEPS = 8
_LEAST_STEPS = 3
_LEAST_LOADS = 48
_LEAST_LOAD_MS = 0.01


def warm_up(bench: Bench) -> None:
    """Use every adapter once, in the order that `measure_loads` goes round them."""
    bench.one_by_one([Call(bench.base_model, 64, 8)])
    bench.one_by_one(Call(a.name, _SHORT_PROMPT_TOKENS, 1) for a in bench.pool.registered)


def measure_loads(bench: Bench) -> Tables:
    """Going round more adapters than an LRU holds misses every time."""
    pool = bench.pool
    if len(pool.resident) <= bench.start.slots:
        return {}
    from_disk, from_cpu = _miss_ms(bench, pool.registered), _miss_ms(bench, pool.resident)
    rows = [
        {
            "rank": rank,
            "max_rank": bench.start.max_rank,
            "loads": len(misses_ms),
            "from_cpu_ms": max(_LEAST_LOAD_MS, misses_ms.median()),
            "from_disk_ms": max(_LEAST_LOAD_MS, from_disk[rank].median() - misses_ms.median()),
        }
        for rank, misses_ms in from_cpu.items()
    ]
    return {"loads": rows}


def _miss_ms(bench: Bench, adapters: list[Adapter]) -> dict[int, pd.Series]:
    """Each adapter gets two one-step requests, of which only the first can load it."""
    order = adapters * -(-_LEAST_LOADS // len(adapters))
    calls = (Call(adapter.name, _SHORT_PROMPT_TOKENS, 1) for adapter in order for _ in range(2))
    step_ms = bench.one_by_one(calls).step_ms.to_numpy()
    extra_ms = pd.Series(step_ms[0::2] - step_ms[1::2], [adapter.rank for adapter in order])
    return {rank: extra_ms.loc[[rank]] for rank in bench.start.ranks}


def measure_decode(bench: Bench) -> Tables:
    """Waves of equal requests: by batch, by adapters in the batch, and by context."""
    rows = []
    for batch in bench.effort.batches:
        # A large wave takes many steps to arrive.
        output_tokens = bench.effort.decode_steps + batch // 8
        room_tokens = _room_tokens(bench, batch) - output_tokens
        if batch > bench.engine.max_sequences or room_tokens < _SHORT_PROMPT_TOKENS:
            continue
        most = min(batch, bench.start.slots)
        waves = {(count, _SHORT_PROMPT_TOKENS) for count in (min(1, most), most // 4 or most, most)}
        waves.add((most, min(_LONG_PROMPT_TOKENS, room_tokens)))
        for adapters, prompt_tokens in sorted(waves):
            models = islice(cycle(bench.models(adapters)), batch)
            bench.client.send([Call(model, prompt_tokens, output_tokens) for model in models])
            rows += bench.step_rows("decode", bench.new_steps(), _LEAST_STEPS)
    return {"steps": rows}


def measure_prefill(bench: Bench) -> Tables:
    """Prompts of growing length, one at a time."""
    (model,) = bench.models(1)
    if bench.engine.async_scheduling:
        steps = _prompts_beside_a_decode(bench, model)
    else:
        sizes = [tokens for tokens in _PREFILL_TOKENS if tokens < _room_tokens(bench, 1)]
        sizes += _long_prompt_tokens(bench)
        steps = bench.one_by_one(Call(model, tokens, 1) for tokens in sizes * _PREFILL_REPEATS)
    return {"steps": bench.step_rows("prefill", steps, _LEAST_STEPS)}


def _long_prompt_tokens(bench: Bench) -> list[int]:
    """Prompts long enough to show attention, where the server takes them, in like chunks."""
    engine, sizes = bench.engine, set()
    room_tokens = min(engine.max_model_len, bench.kv_tokens - _DECODE_ROOM_TOKENS)
    for wanted in (bench.effort.long_context_tokens // 2, bench.effort.long_context_tokens):
        tokens = min(wanted, room_tokens)
        if tokens > engine.max_batched_tokens:
            tokens -= tokens % engine.max_batched_tokens
        sizes.add(tokens - _CHUNK_SLACK_TOKENS)
    return sorted(tokens for tokens in sizes if tokens > _LEAST_LONG_TOKENS)


def _prompts_beside_a_decode(bench: Bench, model: str) -> pd.DataFrame:
    """An idle engine would add the host work that a busy one does during the step before."""
    room_tokens = _room_tokens(bench, 2) - _SETTLING_STEPS
    sizes = [tokens for tokens in _PREFILL_TOKENS if tokens < room_tokens]
    sizes += _long_prompt_tokens(bench)
    prompts = [Call(model, tokens, _SETTLING_STEPS) for tokens in sizes]
    chunks = sum(tokens // bench.engine.max_batched_tokens for tokens in sizes)
    decode_tokens = min(room_tokens, 3 * _SETTLING_STEPS * len(prompts) + chunks)
    # The first request gives the decode time to get under way.
    opening = [Call(model, _SHORT_PROMPT_TOKENS, n) for n in (decode_tokens, _SETTLING_STEPS)]
    for _ in range(_PREFILL_REPEATS):
        bench.client.keep_open(iter(opening + prompts), 2)
    return bench.new_steps()


def measure_queue(bench: Bench) -> Tables:
    """Long requests hold every slot, while requests for one more adapter queue behind them."""
    slots, rows = bench.start.slots, []
    output_tokens = min(256, _room_tokens(bench, slots + 1) - _SHORT_PROMPT_TOKENS)
    if len(bench.pool.resident) <= slots or output_tokens < bench.effort.decode_steps:
        return {}
    *holders, outsider = bench.models(slots + 1)
    for waiting in bench.effort.queues:
        calls = [Call(model, _SHORT_PROMPT_TOKENS, output_tokens) for model in holders]
        calls += [Call(outsider, 2, 1, due_s=0.1) for _ in range(waiting)]
        bench.client.send(calls)
        steps = bench.new_steps().query("prefill_tokens == 0")
        rows += bench.step_rows("queue", steps, _LEAST_STEPS)
    return {"steps": rows}


def _room_tokens(bench: Bench, batch: int) -> int:
    """The longest that each of `batch` requests can grow without a preemption."""
    block_tokens = bench.engine.block_tokens
    blocks = (bench.kv_tokens // block_tokens - 1) // batch
    return min(blocks * block_tokens, bench.engine.max_model_len)
