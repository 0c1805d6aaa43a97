"""From the engine's sums to an `Outcome`."""

import numpy as np

from loratwin.twin.outcome import SERVED_SHARE, Outcome
from loratwin.twin.rings import ANCHORS
from loratwin.twin.state import Engine
from loratwin.workload import Traffic

SERIES = np.dtype(
    {
        "names": "time_s running waiting batch_adapters kv_share finished preemptions".split(),  # noqa: SIM905
        "formats": ["f8", "i8", "i8", "i8", "f8", "i8", "i8"],
    }
)
PER_ADAPTER = np.dtype(
    [(name, "i8") for name in ("rank", "arrived", "finished", "cpu_loads")]
    + [(name, "f8") for name in ("total_tok_s", "mean_ttft_ms", "max_ttft_ms", "mean_e2e_ms")]
)


def sample(engine: Engine, time_s: float) -> tuple:
    """A row of the time series, read while paused at the first step that ends after `time_s`."""
    scheduler, totals = engine.scheduler, engine.totals
    counts = (totals["finished"], totals["preemptions"])
    if engine.step["start_s"] > time_s:  # the server was idle until this step
        return (time_s, 0, 0, 0, 0.0, *counts)
    kv_share = 1 - scheduler["free_blocks"] / engine.limits["blocks"]
    load = (scheduler["running"], scheduler["waiting"], scheduler["active_adapters"], kv_share)
    return (time_s, *load, *counts)


def offered_load(traffic: Traffic) -> tuple[int, float]:
    """The requests that arrive, and the tokens that they ask for."""
    arrived = prompt_tokens = output_tokens = 0
    for requests in traffic.batches():
        arrived += len(requests.arrival_s)
        prompt_tokens += int(requests.prompt_tokens.sum(dtype=np.int64))
        output_tokens += int(requests.output_tokens.sum(dtype=np.int64))
    return arrived, prompt_tokens + output_tokens / traffic.generated_share


def refused_outcome(traffic: Traffic, kv_tokens: int) -> Outcome:
    arrived, offered_tokens = offered_load(traffic)
    duration_s = traffic.duration_s or max(
        (float(requests.arrival_s[-1]) for requests in traffic.batches()), default=0.0
    )
    per_s = 1 / duration_s if duration_s else 0.0
    return Outcome(
        status="no_memory",
        kv_tokens=kv_tokens,
        duration_s=duration_s,
        offered_req_s=arrived * per_s,
        offered_tok_s=offered_tokens * per_s,
        arrived=arrived,
        unfinished=arrived,
    )


def finished_outcome(
    engine: Engine, traffic: Traffic, kv_tokens: int, series: np.ndarray | None
) -> Outcome:
    totals = dict(zip(engine.totals.dtype.names, engine.totals.item(), strict=True))
    blocks, last_step_end_s = int(engine.limits["blocks"]), float(engine.step["end_s"])
    duration_s = traffic.duration_s or last_step_end_s or 1.0
    # The sums over time include all of the step that was in flight at the end.
    summed_s = max(duration_s, last_step_end_s)
    offered_tokens = (
        totals["arrived_prompt_tokens"] + totals["arrived_output_tokens"] / traffic.generated_share
    )
    served_tokens = totals["finished_prompt_tokens"] + totals["finished_output_tokens"]
    requests = engine.finished[: totals["finished"]]
    pool = engine.requests[1 : engine.scheduler["requests_in_use"] + 1]
    per_adapter = _per_adapter(engine, traffic, duration_s)
    return Outcome(
        status="ok" if served_tokens >= SERVED_SHARE * offered_tokens else "starved",
        kv_tokens=kv_tokens,
        duration_s=duration_s,
        offered_req_s=totals["arrived"] / duration_s,
        offered_tok_s=offered_tokens / duration_s,
        total_tok_s=served_tokens / duration_s,
        output_tok_s=totals["finished_output_tokens"] / duration_s,
        arrived=totals["arrived"],
        finished=totals["finished"],
        unfinished=totals["arrived"] - totals["finished"],
        turned_away=totals["turned_away"],
        preemptions=totals["preemptions"],
        recomputed_tokens=totals["recomputed_tokens"],
        cpu_loads=int(per_adapter["cpu_loads"].sum()),
        disk_loads=totals["disk_loads"],
        reloads=totals["reloads"],
        mean_running=totals["running_s"] / summed_s,
        mean_waiting=totals["waiting_s"] / summed_s,
        mean_batch_adapters=totals["adapter_s"] / summed_s,
        mean_kv_share=totals["block_s"] / summed_s / max(1, blocks),
        peak_kv_share=1 - totals["fewest_free_blocks"] / max(1, blocks),
        requests=requests,
        open_arrival_s=pool["arrival_s"][pool["generated"] < pool["output_tokens"]],
        per_adapter=per_adapter,
        series=series,
    )


def _per_adapter(engine: Engine, traffic: Traffic, duration_s: float) -> np.ndarray:
    adapters = engine.adapters[1:-ANCHORS]
    table = np.empty(len(adapters), PER_ADAPTER)
    table["rank"] = traffic.ranks
    for name in ("arrived", "finished", "cpu_loads"):
        table[name] = adapters[name]
    finished = np.where(adapters["finished"], adapters["finished"], np.nan)
    table["total_tok_s"] = adapters["finished_tokens"] / duration_s
    table["mean_ttft_ms"] = 1e3 * adapters["ttft_sum_s"] / finished
    table["max_ttft_ms"] = np.where(adapters["finished"], 1e3 * adapters["max_ttft_s"], np.nan)
    table["mean_e2e_ms"] = 1e3 * adapters["e2e_sum_s"] / finished
    return table
