"""From the replicas' sums to an `Outcome`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from loratwin.core.compiled import kernel
from loratwin.core.twin.outcome import SERVED_SHARE, Outcome
from loratwin.core.twin.state import FINISHED, NOT_YET, TOTALS, Fleet, Replica
from loratwin.core.workload import Traffic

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
PER_REPLICA = np.dtype(
    [(name, "i8") for name in ("kv_tokens", "arrived", "finished", "preemptions", "cpu_loads")]
    + [(name, "f8") for name in ("mean_running", "mean_waiting", "mean_kv_share", "peak_kv_share")]
    + [("prefix_hit_share", "f8")]
)
_ROUTED = np.dtype([*FINISHED.descr, ("replica", "i4")])


def sample(replica: Replica, time_s: float) -> tuple:
    """A row of the time series, read after advancing to `time_s`."""
    scheduler, totals = replica.scheduler, replica.totals
    kv_share = 1 - replica.kv_cache["free_blocks"] / replica.limits["blocks"]
    load = (scheduler["running"], scheduler["waiting"], scheduler["active_adapters"], kv_share)
    return (time_s, *load, totals["finished"], totals["preemptions"])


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
    fleet: Fleet, traffic: Traffic, kv_tokens: int, series: NDArray | None = None
) -> Outcome:
    """Counts and means over time are summed over the replicas."""
    replicas = fleet.replicas
    each_totals, each_blocks = replicas["totals"].tolist(), replicas["limits"]["blocks"].tolist()
    sums = each_totals[0] if len(replicas) == 1 else map(sum, zip(*each_totals, strict=True))
    totals = dict(zip(TOTALS.names or (), sums, strict=True))
    duration_s, summed_s = _durations_s(fleet, traffic)
    offered_tokens = (
        totals["arrived_prompt_tokens"] + totals["arrived_output_tokens"] / traffic.generated_share
    )
    served_tokens = totals["finished_prompt_tokens"] + totals["finished_output_tokens"]
    per_adapter = np.zeros(len(traffic.ranks), PER_ADAPTER)
    cpu_loads = _sum_adapters(fleet.adapters, traffic.ranks, float(duration_s), per_adapter)
    pool = fleet.requests[1 : fleet.clients["requests_in_use"][0] + 1]
    open_arrival_s, open_ttft_ms = _open_requests(pool, replicas, float(duration_s))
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
        cpu_loads=cpu_loads,
        disk_loads=totals["disk_loads"],
        reloads=totals["reloads"],
        mean_running=totals["running_s"] / summed_s,
        mean_waiting=totals["waiting_s"] / summed_s,
        mean_batch_adapters=totals["adapter_s"] / summed_s,
        mean_kv_share=totals["block_s"] / summed_s / max(1, sum(each_blocks)),
        peak_kv_share=max(_peak_kv_shares(fleet)),
        prefix_hit_share=totals["hit_tokens"] / max(1, totals["looked_up_tokens"]),
        requests=fleet.finished[: totals["finished"]],
        open_arrival_s=open_arrival_s,
        open_ttft_ms=open_ttft_ms,
        per_adapter=per_adapter,
        series=series,
    )


def fleet_outcome(fleet: Fleet, traffic: Traffic, kv_tokens: list[int]) -> Outcome:
    outcome = finished_outcome(fleet, traffic, sum(kv_tokens))
    requests = np.zeros(outcome.finished, _ROUTED)
    for name in FINISHED.names or ():
        requests[name] = outcome.requests[name]
    if len(kv_tokens) > 1:
        requests["replica"] = fleet.finished_replica[: outcome.finished]
    totals, summed_s = fleet.replicas["totals"], _durations_s(fleet, traffic)[1]
    table = np.empty(len(kv_tokens), PER_REPLICA)
    table["kv_tokens"], table["cpu_loads"] = kv_tokens, fleet.adapters["cpu_loads"].sum(axis=1)
    for name in ("arrived", "finished", "preemptions"):
        table[name] = totals[name]
    table["mean_running"] = totals["running_s"] / summed_s
    table["mean_waiting"] = totals["waiting_s"] / summed_s
    blocks = np.maximum(1, fleet.replicas["limits"]["blocks"])
    table["mean_kv_share"] = totals["block_s"] / summed_s / blocks
    table["peak_kv_share"] = _peak_kv_shares(fleet)
    table["prefix_hit_share"] = totals["hit_tokens"] / np.maximum(1, totals["looked_up_tokens"])
    return replace(outcome, requests=requests, per_replica=table)


def _durations_s(fleet: Fleet, traffic: Traffic) -> tuple[float, float]:
    """Of the run, and of the sums over time, which include all of the last step."""
    last_step_end_s = max(fleet.replicas["step"]["end_s"].tolist())
    duration_s = traffic.duration_s or last_step_end_s or 1.0
    return duration_s, max(duration_s, last_step_end_s)


def _peak_kv_shares(fleet: Fleet) -> list[float]:
    blocks = fleet.replicas["limits"]["blocks"].tolist()
    fewest = fleet.replicas["totals"]["fewest_free_blocks"].tolist()
    return [1 - free / max(1, count) for free, count in zip(fewest, blocks, strict=True)]


@kernel
def _sum_adapters(adapters: NDArray, ranks: NDArray, duration_s: float, table: NDArray) -> int:
    """Fill a row of `table` for each adapter. Returns the loads of all."""
    cpu_loads = 0
    for number in range(len(table)):
        row, tokens, ttft_s, e2e_s = table[number], 0, 0.0, 0.0
        for replica in range(len(adapters)):
            adapter = adapters[replica, number + 1]
            row.arrived += adapter.arrived
            row.finished += adapter.finished
            row.cpu_loads += adapter.cpu_loads
            row.max_ttft_ms = max(row.max_ttft_ms, 1e3 * adapter.max_ttft_s)
            tokens += adapter.finished_tokens
            ttft_s, e2e_s = ttft_s + adapter.ttft_sum_s, e2e_s + adapter.e2e_sum_s
        row.rank, row.total_tok_s = ranks[number], tokens / duration_s
        row.mean_ttft_ms, row.mean_e2e_ms = 1e3 * ttft_s / row.finished, 1e3 * e2e_s / row.finished
        if row.finished == 0:
            row.max_ttft_ms = np.nan
        cpu_loads += row.cpu_loads
    return cpu_loads


@kernel
def _open_requests(pool: NDArray, replicas: NDArray, end_s: float) -> tuple[NDArray, NDArray]:
    """When each arrived, and its TTFT in ms, or its wait so far."""
    arrival_s, ttft_ms, count = np.empty(len(pool)), np.empty(len(pool), np.float32), 0
    for request in pool:
        if request.generated < request.output_tokens:
            # A request does not say which replica has it, but their front ends hardly differ.
            answered_s = request.first_token_s + replicas[0].costs.frontend_s
            until_s = end_s if request.first_token_s == NOT_YET else answered_s
            arrival_s[count], ttft_ms[count] = (
                request.arrival_s,
                1e3 * (until_s - request.arrival_s),
            )
            count += 1
    return arrival_s[:count], ttft_ms[:count]
