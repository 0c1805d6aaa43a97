"""What all replicas share: the records of open requests, and the log of finished ones."""

from loratwin.core.compiled import inlined
from loratwin.core.twin.state import NONE, Replica
from loratwin.core.workload import BASE_MODEL


@inlined
def new_record(replica: Replica) -> int:
    clients = replica.clients
    index = clients.spare_request
    if index == NONE:
        clients.requests_in_use += 1
        return clients.requests_in_use
    clients.spare_request = replica.requests[index].next
    return index


@inlined
def retire_record(replica: Replica, index: int) -> None:
    clients = replica.clients
    replica.requests[index].next, clients.spare_request = clients.spare_request, index


@inlined
def record_finished(replica: Replica, index: int) -> None:
    request, totals, clients = replica.requests[index], replica.totals, replica.clients
    ttft_s = request.first_token_s - request.arrival_s + replica.costs.frontend_s
    decode_s = replica.step.end_s - request.first_token_s
    row = replica.finished[clients.finished]
    row.arrival_s, row.adapter = request.arrival_s, request.adapter + BASE_MODEL
    row.ttft_ms, row.e2e_ms = 1e3 * ttft_s, 1e3 * (ttft_s + decode_s)
    row.tpot_ms = 1e3 * decode_s / (request.output_tokens - 1)  # NaN for a single token
    if len(replica.finished_replica):
        replica.finished_replica[clients.finished] = replica.number
    clients.finished += 1
    tell_client(replica, replica.step.end_s + replica.costs.frontend_s)
    totals.finished += 1
    totals.finished_prompt_tokens += request.prompt_tokens
    totals.finished_output_tokens += request.output_tokens
    adapter = replica.adapters[request.adapter]
    adapter.finished += 1
    adapter.finished_tokens += request.prompt_tokens + request.output_tokens
    adapter.ttft_sum_s += ttft_s
    adapter.max_ttft_s = max(adapter.max_ttft_s, ttft_s)
    adapter.e2e_sum_s += ttft_s + decode_s


@inlined
def tell_client(replica: Replica, done_s: float) -> None:
    clients = replica.clients
    if clients.concurrency:
        replica.done_s[clients.done & (len(replica.done_s) - 1)] = done_s
        clients.done += 1
