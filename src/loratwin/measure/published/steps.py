"""Rows of the steps table from each micro-benchmark.

The server logs a step's adapters and, in newer logs, its tokens. The rest follows from the
benchmark's shape: identical requests, all sent at once, which then advance in lock-step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from loratwin.measure.published.cases import Case
from loratwin.measure.published.layout import BATCHED_TOKENS, BLOCK_TOKENS
from loratwin.measure.published.logs import ClientLog, ServerLog

DEFAULT_SEQUENCES = 256  # vLLM's limit on this GPU, where the client sets none
MIN_GROUP_STEPS = 10
ADAPTER_BIN = 16
PREFILL_BIN_TOKENS = 256
IDLE_FACTOR = 5


@dataclass(frozen=True)
class Benchmark:
    slots: int
    max_rank: int
    adapters: int
    batch: int
    requests: int
    prompt_tokens: int
    output_tokens: int

    @classmethod
    def of(cls, client: ClientLog) -> "Benchmark":
        settings, requests = client.settings, math.ceil(client.figures["finished"])
        if not settings.get("synthetic_output_length"):
            raise ValueError("its client log lacks synthetic_output_length")
        slots = settings.get("max-loras", 0)
        return cls(
            slots=slots,
            max_rank=settings.get("max-lora-rank", 0) if slots else 0,
            adapters=settings.get("restrict_loras", slots) if slots else 0,
            batch=settings.get("max-num-seqs") or DEFAULT_SEQUENCES,
            requests=requests,
            prompt_tokens=round(client.figures["prompt_tokens"] / requests),
            output_tokens=settings["synthetic_output_length"],
        )

    def row(
        self, name: str, decode: float, prefill: float, adapters: float, steps: int, step_ms: float
    ) -> dict[str, Any]:
        return {
            "benchmark": name,
            "slots": self.slots,
            "max_rank": self.max_rank,
            "decode_tokens": decode,
            "prefill_tokens": prefill,
            # A request is half-way through its output in the median step.
            "context_tokens": decode * (self.prompt_tokens + self.output_tokens / 2) + prefill,
            "adapters": adapters,
            "waiting": 0,
            "skipped": 0,
            "steps": steps,
            "step_ms": step_ms,
        }


def step_rows(case: Case) -> Iterator[dict[str, Any]]:
    if case.client is None:
        return
    benchmark = Benchmark.of(case.client)
    name = f"{case.tree}/{case.name}"
    if case.server is None:
        if case.tree != "loading" and benchmark.output_tokens > 1:
            yield _client_row(f"client/{name}", benchmark, case.client.figures["p50_itl_ms"])
        return
    if case.server.steps.empty:
        raise ValueError("its server_out.log holds no steps")
    if case.tree == "loading":
        alone, loaded = case.server.steps.query("adapters == 1"), case.server.steps.iloc[:0]
    elif case.server.steps.tokens.notna().all():
        alone, loaded = _counted_steps(benchmark, case.server.steps)
    else:
        alone, loaded = _uncounted_steps(benchmark, case.server)
    yield from _grouped(f"single/{name}", benchmark, alone.assign(decode=1, prefill=0))
    yield from _grouped(name, benchmark, loaded)


def _client_row(name: str, benchmark: Benchmark, itl_ms: float) -> dict[str, Any]:
    """Most steps only decode, so the median gap between tokens is such a step."""
    pool, batch = benchmark.adapters, min(benchmark.batch, benchmark.requests)
    adapters = pool * (1 - (1 - 1 / pool) ** batch) if pool else 0
    steps = benchmark.requests // batch * benchmark.output_tokens
    return benchmark.row(name, batch, 0, adapters, steps, itl_ms)


def _counted_steps(benchmark: Benchmark, steps: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The steps of lone requests, and those under load, of a log that counts tokens."""
    batch = benchmark.batch
    full = np.flatnonzero(steps.tokens == batch)
    if not len(full):
        return steps.iloc[:0], steps.iloc[:0]
    alone = steps.iloc[: full[0]].query("tokens == 1")
    # The first step is a lone prompt. An adapter's tokenizer may count one more than the client.
    prompt_tokens = max(2, steps.tokens.iloc[0])
    loaded = steps.iloc[full[0] :].query("tokens > 0")
    # A full batch swaps each finished request's one token for a whole prompt. A remainder
    # means a chunked prompt, whose share is unknown.
    admitted = (loaded.tokens - batch).clip(lower=0) / (prompt_tokens - 1)
    prefill = admitted * prompt_tokens
    loaded = loaded.assign(decode=loaded.tokens - prefill, prefill=prefill)
    return alone, loaded[(admitted % 1 == 0) & (admitted <= batch)]


def _uncounted_steps(benchmark: Benchmark, server: ServerLog) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The same of an older log: one trial request, an empty step, then waves of full batches."""
    steps, batch, output_tokens = server.steps, benchmark.batch, benchmark.output_tokens
    alone, loaded = steps.iloc[1:output_tokens], steps.iloc[output_tokens + 1 :]
    if output_tokens == 1:
        fills_steps = batch * benchmark.prompt_tokens >= BATCHED_TOKENS
        full = loaded.iloc[2:-2] if fills_steps else loaded.iloc[:0]
        return alone, full.assign(decode=0, prefill=BATCHED_TOKENS)
    blocks = math.ceil((benchmark.prompt_tokens + output_tokens) / BLOCK_TOKENS)
    # Preemptions shrink the batch by an amount that the log does not give.
    fits = batch * blocks * BLOCK_TOKENS <= (server.kv_tokens or 0)
    waves = benchmark.requests // batch if fits else 0
    return alone, loaded.iloc[: waves * output_tokens].assign(decode=batch, prefill=0)


def _grouped(name: str, benchmark: Benchmark, steps: pd.DataFrame) -> Iterator[dict[str, Any]]:
    steps = steps[steps.loads == 0]
    if steps.empty:
        return
    # Decode-only steps are grouped by their exact batch, the others by their prefill.
    keys = [
        steps.decode.where(steps.prefill == 0, -1),
        steps.prefill // PREFILL_BIN_TOKENS,
        steps.adapters // ADAPTER_BIN,
    ]
    for _, group in steps.groupby(keys):
        busy = group[group.step_ms <= IDLE_FACTOR * group.step_ms.median()]
        if len(busy) >= MIN_GROUP_STEPS:
            middle = busy[["decode", "prefill", "adapters", "step_ms"]].median()
            yield benchmark.row(
                name, middle.decode, middle.prefill, middle.adapters, len(busy), middle.step_ms
            )
