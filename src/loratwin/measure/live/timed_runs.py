"""Timed open-loop runs, and the probe that scales their rates to the server."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.twin.outcome import SERVED_SHARE
from loratwin.core.workload import Lengths, Scenario
from loratwin.measure.live.bench import Bench
from loratwin.measure.live.client import (
    MAX_CLIENT_LAG_MS,
    Call,
    calls_of,
    measured_latencies,
    p99_lag_ms,
)
from loratwin.measure.live.microbenchmarks import Tables
from loratwin.measure.live.start_plan import Start, TimedRun
from loratwin.measure.live.vllm_process import ServerFault

# Adapters are unequally popular: their rates are dealt in these proportions.
_RATE_WEIGHTS = (4, 2, 1, 1)
_LEAST_STEPS = 40


def probe_capacity(bench: Bench) -> float:
    """Requests a second in a closed loop that always has a queue."""
    lengths = _lengths(bench)
    request_tokens = (lengths.prompt_tokens + lengths.output_tokens).mean()
    count = int(3 * min(bench.kv_tokens / request_tokens, bench.engine.max_sequences / 2)) + 1
    run = TimedRun("probe", 1, bench.start.adapters, seed=0)
    calls = _calls(bench, run, _scenario(bench.start, run, 5000), duration_s=1)
    bench.client.keep_open(cycle(calls), count, bench.effort.probe_s)
    settled_s = bench.effort.probe_s / 3
    steps = bench.new_steps()
    steps = steps[steps.end_s.between(settled_s, bench.effort.probe_s)]
    bench.drain()
    decode_tok_s = steps.decode_tokens.sum() / (bench.effort.probe_s - settled_s)
    if decode_tok_s == 0:
        raise ServerFault("The server generated nothing while its capacity was probed.")
    return float(decode_tok_s / lengths.output_tokens.mean())


def measure_run(bench: Bench, run: TimedRun, capacity_per_s: float) -> Tables:
    scenario = _scenario(bench.start, run, run.load * capacity_per_s)
    duration_s = bench.effort.run_s
    calls = _calls(bench, run, scenario, duration_s)
    bench.client.send(calls, duration_s)
    steps = bench.new_steps().query("end_s <= @duration_s")
    bench.drain()
    row = _settings(bench.start, run, scenario) | client_figures(calls, duration_s)
    row |= _server_figures(steps, duration_s) | {"kv_tokens": bench.kv_tokens}
    is_fitted = run.split == "fit" and not row["client_behind"]
    return {"runs": [row], "steps": bench.step_rows("run", steps, _LEAST_STEPS) * is_fitted}


def refused_run(start: Start, run: TimedRun, capacity_per_s: float) -> dict[str, Any]:
    scenario = _scenario(start, run, run.load * capacity_per_s)
    return _settings(start, run, scenario) | {"status": "no_memory", "client_behind": False}


def client_figures(calls: list[Call], duration_s: float) -> dict[str, Any]:
    """Over finished requests, as the twin and vLLM's benchmark count."""
    sent = pd.DataFrame(map(vars, calls), columns=list(Call.__annotations__))
    sent = sent.drop(columns=["model", "shared"]).astype(float)
    done = sent[sent.end_s <= duration_s]
    offered_tokens = (sent.prompt_tokens + sent.output_tokens).sum()
    served_tokens = (done.prompt_tokens + done.output_tokens).sum()
    gaps, decode_ms = done.output_tokens - 1, 1e3 * (done.end_s - done.first_token_s)
    lag_ms = p99_lag_ms(calls, duration_s)
    return {
        "status": "ok" if served_tokens >= SERVED_SHARE * offered_tokens else "starved",
        "client_behind": lag_ms > MAX_CLIENT_LAG_MS,
        "p99_client_lag_ms": lag_ms,
        "duration_s": duration_s,
        "offered_req_s": len(sent) / duration_s,
        "offered_tok_s": offered_tokens / duration_s,
        "asked_output_tokens": sent.output_tokens.mean(),
        "finished": len(done),
        "total_tok_s": served_tokens / duration_s,
        "output_tok_s": done.output_tokens.sum() / duration_s,
        **measured_latencies([calls[row] for row in done.index]),
        "mean_itl_ms": decode_ms.sum() / max(1, gaps.sum()),
    }


def _server_figures(steps: pd.DataFrame, duration_s: float) -> dict[str, float]:
    share = steps.step_ms / 1e3 / duration_s
    return {
        **{f"mean_{name}": share @ steps[name] for name in ("running", "waiting", "kv_share")},
        "max_waiting": steps.waiting.max(),
        "preemptions": steps.preemptions.sum(),
    }


def _settings(start: Start, run: TimedRun, scenario: Scenario) -> dict[str, Any]:
    return {
        "split": run.split,
        "rates": scenario.rates_text,
        "ranks": scenario.ranks_text,
        "adapters": run.adapters,
        "slots": start.slots,
        "max_rank": start.max_rank,
        "seed": run.seed,
        "warm": True,
        "queue_full": False,
    }


def _scenario(start: Start, run: TimedRun, rate_per_s: float) -> Scenario:
    unit_per_s = rate_per_s / np.resize(_RATE_WEIGHTS, run.adapters).sum()
    rates = tuple(float(f"{weight * unit_per_s:.3g}") for weight in _RATE_WEIGHTS)
    return Scenario(rates, start.ranks)


def _lengths(bench: Bench) -> Lengths:
    lengths = Lengths.sharegpt(bench.effort.lengths)
    if lengths.longest_request_tokens > bench.engine.max_model_len:
        raise InputError(
            f"Requests have up to {lengths.longest_request_tokens:,} tokens, and the server takes "
            f"{bench.engine.max_model_len:,}. Raise --max-model-len."
        )
    return lengths


def _calls(bench: Bench, run: TimedRun, scenario: Scenario, duration_s: float) -> list[Call]:
    workload = scenario.workload(run.adapters, _lengths(bench), duration_s, run.seed)
    return calls_of(workload.to_replay(), bench.pool.names_for(workload.ranks.tolist()))
