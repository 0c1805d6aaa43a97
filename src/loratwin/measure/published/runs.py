"""A row of the runs table from each hour-long run."""

import math
import re
from typing import Any

from loratwin.core.twin.outcome import SERVED_SHARE
from loratwin.core.workload import Scenario
from loratwin.measure.published.cases import Case
from loratwin.measure.published.client_log import ClientLog
from loratwin.measure.published.series import series_figures

# The authors' client falls behind from this rate, and their queue stops growing near 25,000.
CLIENT_LIMIT_REQ_S = 65
FULL_QUEUE_REQUESTS = 20_000
_FIT_RANKS = (8, 16, 32)


def run_row(case: Case, kv_tokens: dict[tuple[int, int], float]) -> dict[str, Any] | None:
    """None for a port clash, a crash or a cancelled job: missing data, not an infeasible cell."""
    if not (case.client or case.refused):
        return None
    slots, adapters, max_rank = case.numbers
    if case.client and case.client.adapters:
        adapters = case.client.adapters  # two runs lie in each other's folders
    rates, ranks = _rates_and_ranks(case, max_rank)
    scenario = Scenario(rates, ranks)
    offered_req_s = math.fsum(rates[turn % len(rates)] for turn in range(adapters))
    row = {
        "split": case.tree,
        "rates": scenario.rates_text,
        "ranks": scenario.ranks_text,
        "adapters": adapters,
        "slots": slots,
        "max_rank": max_rank,
        "status": "no_memory",
        "offered_req_s": offered_req_s,
        "client_behind": offered_req_s >= CLIENT_LIMIT_REQ_S,
        "queue_full": False,
    }
    if case.client:
        row |= _figures(case, case.client, offered_req_s)
        row["kv_tokens"] = kv_tokens.get((slots, max_rank), math.nan)
    return row


def _rates_and_ranks(case: Case, max_rank: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
    folder = case.name.partition("/")[0]
    if case.tree == "fit":
        rates = folder.partition("_rates_")[2]
        ranks = tuple(rank for rank in _FIT_RANKS if rank <= max_rank)
    else:
        rates, _, sizes = folder.removeprefix("rate_").partition("_size_")
        ranks = tuple(map(int, sizes.split("-")))
    return tuple(map(float, re.split("[-_]", rates))), ranks


def _figures(case: Case, client: ClientLog, offered_req_s: float) -> dict[str, Any]:
    if client.pool_tokens is None:
        raise ValueError("its client log lacks the line 'Prompts retrieved'")
    figures = client.figures | series_figures(case.series, client.figures["duration_s"])
    offered_tok_s = offered_req_s * sum(client.pool_tokens)
    total_tok_s = figures["prompt_tok_s"] + figures["output_tok_s"]
    return {
        **figures,
        "asked_output_tokens": client.pool_tokens[1],
        "offered_tok_s": offered_tok_s,
        "total_tok_s": total_tok_s,
        "status": "starved" if total_tok_s < SERVED_SHARE * offered_tok_s else "ok",
        "queue_full": figures["max_waiting"] >= FULL_QUEUE_REQUESTS,
    }
