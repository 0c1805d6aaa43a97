import json
import socket

import pytest

from loratwin.measure.live.client import Call, Client, p99_lag_ms
from loratwin.measure.live.timed_runs import client_figures
from loratwin.measure.live.vllm_process import HOST, Server, ServerFault


def test_figures_count_only_requests_that_finished_in_time():
    calls = [Call("a", 9, 11, 0, 0, 0.1, 0.3), Call("a", 50, 30, 1, 1, 1.1)]
    figures = client_figures(calls, duration_s=2)
    assert (figures["status"], figures["client_behind"]) == ("starved", False)
    assert (figures["total_tok_s"], figures["offered_tok_s"]) == (10, 50)
    assert (figures["mean_ttft_ms"], figures["mean_tpot_ms"]) == pytest.approx((100, 20))


@pytest.mark.parametrize("call", [Call("a", 1, 2, 0, 0.5, 0.6, 0.7), Call("a", 1, 2, due_s=1)])
def test_late_or_unsent_requests_mark_the_client_as_behind(call):
    assert client_figures([call], duration_s=2)["client_behind"]


def test_lag_is_the_time_from_due_to_sent():
    assert p99_lag_ms([Call("a", 1, 2, due_s=1, sent_s=1.25)]) == 250


def test_silent_server_is_a_fault(tmp_path):
    with socket.create_server((HOST, 0)) as silent:
        client = Client(Server(silent.getsockname()[1], "base", tmp_path).url, timeout_s=0.1)
        with pytest.raises(ServerFault, match="sent nothing"):
            client.send([Call("base", 1, 1)])


def test_no_two_prompts_share_a_block_even_between_clients():
    clients = [Client("unused", timeout_s=1) for _ in range(2)]
    bodies = [client._body(Call("a", 40, 1)) for client in clients for _ in range(300)]
    assert len({tuple(json.loads(body)["prompt"][:8]) for body in bodies}) == 600
