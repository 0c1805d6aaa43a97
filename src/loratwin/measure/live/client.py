"""The load client: requests of exact lengths, sent on a schedule or in a closed loop."""

import asyncio
import json
import math
import re
import resource
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from loratwin.core.twin import Latency
from loratwin.core.workload import Replay
from loratwin.measure.live.vllm_process import ServerFault
from loratwin.measure.observation import Timings

if TYPE_CHECKING:
    from aiohttp import ClientSession

MAX_CLIENT_LAG_MS = 100
_USAGE = re.compile(rb'"completion_tokens":\s*(\d+)')
_TAIL_BYTES = 2048
_OPENING_TOKENS = 6


@dataclass
class Call:
    """A request, and the times at which things happened to it, in seconds from the start."""

    model: str
    prompt_tokens: int
    output_tokens: int
    due_s: float = 0.0
    sent_s: float = math.nan
    first_token_s: float = math.nan
    end_s: float = math.nan
    shared: tuple[tuple[int, int], ...] = ()  # the strands of its prefix, and where each ends
    priority: int = 0


def calls_of(traffic: Replay, models: Sequence[str]) -> list[Call]:
    """`models` are the adapters' names, and last the base model's."""
    columns = (column.tolist() for column in traffic.requests)
    own = np.zeros(len(models)) if traffic.priorities is None else np.append(traffic.priorities, 0)
    calls = [
        Call(models[adapter], prompt_tokens, output_tokens, due_s, priority=int(own[adapter]))
        for due_s, adapter, prompt_tokens, output_tokens in zip(*columns, strict=True)
    ]
    if prefixes := traffic.requests.prefixes:
        strands = prefixes.strands.tolist()
        for call, strand, end in zip(calls, *(own.tolist() for own in prefixes[:2]), strict=True):
            while strand:
                call.shared = ((strand, end), *call.shared)
                strand, end = strands[strand][0], min(end, strands[strand][1])
    return calls


def timings_of(calls: Sequence[Call]) -> Timings:
    rows = [(call.sent_s, call.first_token_s, call.end_s, call.output_tokens - 1) for call in calls]
    sent_s, first_s, end_s, gaps = np.array(rows, float).reshape(-1, 4).T
    tpot_ms = 1e3 * (end_s - first_s) / np.where(gaps > 0, gaps, np.nan)
    return Timings(sent_s, 1e3 * (first_s - sent_s), tpot_ms, 1e3 * (end_s - sent_s))


def latency_figures(ttft: Latency, tpot: Latency) -> dict[str, float]:
    return {
        "mean_ttft_ms": ttft.mean_ms,
        "p50_ttft_ms": ttft.p50_ms,
        "p99_ttft_ms": ttft.p99_ms,
        "mean_tpot_ms": tpot.mean_ms,
        "p99_tpot_ms": tpot.p99_ms,
    }


def measured_latencies(calls: Sequence[Call]) -> dict[str, float]:
    timings = timings_of(calls)
    return latency_figures(Latency.of(timings.ttft_ms), Latency.of(timings.tpot_ms))


def p99_lag_ms(calls: Sequence[Call], end_s: float = math.nan) -> float:
    """How late the client sent its calls. One that it never sent counts as sent at `end_s`."""
    sent_s = np.nan_to_num(timings_of(calls).arrival_s, nan=end_s)
    return Latency.of(1e3 * (sent_s - [call.due_s for call in calls])).p99_ms


class Client:
    def __init__(self, url: str, timeout_s: float, headers: dict[str, str] | None = None) -> None:
        self._url, self._timeout_s = f"{url}/v1/completions", timeout_s
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        # From a random number on, since a server may have cached an earlier client's prompts.
        self._first = self._sent = secrets.randbelow(100**_OPENING_TOKENS)
        self.began_s = self._heard_s = 0.0
        # Each waiting request holds a socket. The server raises its own limit.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def send(
        self, calls: Sequence[Call], duration_s: float | None = None, limit_s: float | None = None
    ) -> None:
        """Send each call when it is due. It takes `duration_s`, or at most `limit_s`.

        Calls that are unfinished by then are cancelled.
        """

        async def on_schedule(session: "ClientSession") -> None:
            async with asyncio.TaskGroup() as group:
                for call in calls:
                    await asyncio.sleep(max(0, call.due_s - self._now_s()))
                    group.create_task(self._stream(session, call))
            await asyncio.sleep(max(0, (duration_s or 0) - self._now_s()))

        self._run(on_schedule, duration_s or limit_s)

    def keep_open(self, calls: Iterator[Call], count: int, duration_s: float | None = None) -> None:
        """A closed loop: `count` requests are open at any time."""

        async def one_by_one(session: "ClientSession") -> None:
            for call in calls:
                await self._stream(session, call)

        async def side_by_side(session: "ClientSession") -> None:
            async with asyncio.TaskGroup() as group:
                for _ in range(count):
                    group.create_task(one_by_one(session))

        self._run(side_by_side, duration_s)

    def _now_s(self) -> float:
        return time.monotonic() - self.began_s

    def _run(
        self, work: Callable[["ClientSession"], Awaitable[None]], duration_s: float | None
    ) -> None:
        import aiohttp

        async def in_session() -> None:
            # Idle connections are dropped before the server would, at 5 s, drop them mid-request.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
            # A request may queue for any time, so only silence on all of them is a fault.
            timeout = aiohttp.ClientTimeout(total=None)
            async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
                self.began_s, self._heard_s = time.monotonic(), 0.0
                with suppress(TimeoutError):
                    async with asyncio.timeout(duration_s), asyncio.TaskGroup() as group:
                        watching = group.create_task(self._watch_for_silence())
                        await work(session)
                        watching.cancel()

        try:
            asyncio.run(in_session())
        except BaseExceptionGroup as group:
            first: BaseException = group
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None

    async def _watch_for_silence(self) -> None:
        while (left_s := self._heard_s + self._timeout_s - self._now_s()) > 0:
            await asyncio.sleep(left_s)
        raise ServerFault(f"The server sent nothing for {self._timeout_s:g} s (request_timeout_s).")

    async def _stream(self, session: "ClientSession", call: Call) -> None:
        import aiohttp

        body, tail = self._body(call), b""
        call.sent_s = self._now_s()
        try:
            async with session.post(
                self._url, data=body, headers=self._headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    reason = (await response.text(errors="replace"))[:300]
                    raise ServerFault(f"The server answered {response.status}: {reason}")
                # Parsing each event would make the client the bottleneck on a GPU.
                async for chunk in response.content.iter_any():
                    self._heard_s = self._now_s()
                    if not tail:
                        call.first_token_s = self._heard_s
                    tail = (tail + chunk)[-_TAIL_BYTES:]
        except (aiohttp.ClientError, OSError) as error:
            raise ServerFault(f"A stream broke ({type(error).__name__}: {error}).") from error
        counts = _USAGE.findall(tail)
        if b"[DONE]" not in tail or not counts or int(counts[-1]) != call.output_tokens:
            raise ServerFault(f"A stream ended short of its tokens, with {tail[-200:]!r}.")
        call.end_s = self._now_s()

    def _body(self, call: Call) -> str:
        self._sent += 1
        prompt: list[int] = []
        # Each part begins with a number of its own, so that a cache hits only what is shared.
        parts = [(self._first - strand, end) for strand, end in call.shared]
        for number, end in (*parts, (self._sent, call.prompt_tokens)):
            opening = [11 + number // 100**place % 100 for place in range(_OPENING_TOKENS)]
            prompt += (opening + [10] * end)[: max(0, min(end, call.prompt_tokens) - len(prompt))]
        request = {
            "model": call.model,
            "prompt": prompt,
            "max_tokens": call.output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            **({"priority": call.priority} if call.priority else {}),
            "stream_options": {"include_usage": True},
        }
        return json.dumps(request)
