"""A running server, with a client in front of it and its step log behind."""

import json
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from loratwin.core.profile import EngineSettings
from loratwin.measure.live.async_steps import separate_async_steps
from loratwin.measure.live.client import Call, Client
from loratwin.measure.live.start_plan import AdapterPool, Effort, Start
from loratwin.measure.live.vllm_process import Server, ServerFault

_SHAPE = [
    *("decode_tokens", "prefill_tokens", "context_tokens", "adapters", "waiting", "skipped"),
    "prefill_pairs",
]
_STEP_COLUMNS = [
    *_SHAPE,
    *("end_s", "step_ms", "schedule_ms", "entering", "running", "kv_share", "preemptions"),
    "after_idle",
]
# A step this much longer than its like compiled a kernel, or was interrupted.
_OUTLIER_FACTOR = 3
# Chunks of prompts are alike if their contexts lie in one band of this many tokens.
_CONTEXT_BAND = 2048


class Bench:
    def __init__(self, server: Server, start: Start, effort: Effort, timeout_s: float) -> None:
        self.start, self.effort, self.pool = start, effort, AdapterPool(start)
        self.client, self.base_model = Client(server.url, timeout_s), server.base_model
        self._log, self._read_bytes, self._timeout_s = server.step_log, 0, timeout_s
        lines = self._new_lines()
        if not lines:
            raise ServerFault("The server did not load the step log. Use vLLM's V1 engine.")
        self.description: dict[str, Any] = lines[0]
        self.engine = EngineSettings(**self.description["engine"])
        self.kv_tokens: int = self.description["kv_tokens"]

    def models(self, count: int) -> list[str]:
        return [adapter.name for adapter in self.pool.resident[:count]] or [self.base_model]

    def one_by_one(self, calls: Iterable[Call]) -> pd.DataFrame:
        self.client.keep_open(iter(calls), 1)
        return self.new_steps()

    def new_steps(self) -> pd.DataFrame:
        """The steps since the last look, with `end_s` on the client's clock."""
        steps = pd.DataFrame(self._new_lines(), columns=_STEP_COLUMNS, dtype=float)
        return steps.assign(end_s=steps.end_s - self.client.began_s)

    def drain(self) -> None:
        """Wait until the server has dropped all cancelled requests."""
        deadline_s = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline_s:
            last = self.one_by_one([Call(self.base_model, 1, 1)]).tail(1)
            if (last.running + last.waiting).sum() == 1:
                return
        raise ServerFault("The server kept working on requests that were cancelled.")

    def step_rows(self, name: str, steps: pd.DataFrame, least_steps: int) -> list[dict[str, Any]]:
        """Means over like steps. Costs are linear, so a mean step has the mean time."""
        if self.engine.async_scheduling:
            steps = separate_async_steps(steps, self.engine.max_batched_tokens)
        steps = steps[steps.entering == 0]  # an adapter that enters may have been loaded
        tokens = steps.decode_tokens + steps.prefill_tokens
        sizes = [np.ceil(np.log2(steps[column] + 1)) for column in _SHAPE[:2]]
        sizes += [np.ceil(np.log2(steps[column] + 1) / 2) for column in _SHAPE[2:5]]
        sizes.append(steps.prefill_pairs / steps.prefill_tokens.clip(lower=1) // _CONTEXT_BAND)
        rows = []
        for _, group in steps.groupby([*sizes, tokens > self.engine.graph_tokens]):
            kept = group[group.step_ms <= _OUTLIER_FACTOR * group.step_ms.median()]
            if len(kept) >= least_steps:
                means = kept[[*_SHAPE, "step_ms", "schedule_ms"]].mean().round(3).to_dict()
                server = {"slots": self.start.slots, "max_rank": self.start.max_rank}
                rows.append({"benchmark": name, **server, "steps": len(kept), **means})
        return rows

    def _new_lines(self) -> list[dict[str, Any]]:
        with self._log.open("rb") as stream:
            stream.seek(self._read_bytes)
            text = stream.read()
        whole = text[: text.rfind(b"\n") + 1]
        self._read_bytes += len(whole)
        return [json.loads(line) for line in whole.splitlines()]
