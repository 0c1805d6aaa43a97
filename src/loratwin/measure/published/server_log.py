"""The logs of the authors' instrumented vLLM. Damage raises ValueError."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

_EVENT = re.compile(
    r"\] (?:Timestamp: (\S+)\. Scheduler time: \S+ seconds\. Unique adapters by batch: (\d+)\."
    r"(?: Batched tokens: (\d+))?"
    r"|Total loads from (disk|memory): \d+\. Total loading time from \w+: (\S+) seconds)"
)
_KV_TOKENS = re.compile(r"GPU KV cache size: ([\d,]+) tokens")
_REFUSALS = (
    "larger than the available KV cache memory",
    "No available memory for the cache blocks",
    "CUDA out of memory",
)


@dataclass(frozen=True)
class ServerLog:
    kv_tokens: int | None
    # A row a step, in order: adapters, tokens (NaN in older logs), loads, step_ms.
    steps: pd.DataFrame
    disk_loads_ms: np.ndarray
    # Loads into a slot while serving. Those at start-up also pay for first use.
    cpu_loads_ms: np.ndarray


def parse_server_log(text: str) -> ServerLog:
    steps: list[list[float]] = []
    total_s = {"disk": 0.0, "memory": 0.0}
    loads_ms: dict[str, list[float]] = {"disk": [], "memory": []}
    for time_s, adapters, tokens, origin, loading_s in _EVENT.findall(text):
        if time_s:
            steps.append([float(time_s), float(adapters), float(tokens or "nan"), 0])
            continue
        if steps:
            steps[-1][3] += 1
        if steps or origin == "disk":
            loads_ms[origin].append(1e3 * (float(loading_s) - total_s[origin]))
        total_s[origin] = float(loading_s)
    table = pd.DataFrame(steps, columns=["time_s", "adapters", "tokens", "loads"], dtype=float)
    table["step_ms"] = -1e3 * table.pop("time_s").diff(-1)
    if (table.step_ms < 0).any():
        raise ValueError("its timestamps run backwards")
    kv = _KV_TOKENS.search(text)
    return ServerLog(
        int(kv[1].replace(",", "")) if kv else None,
        table.iloc[:-1],  # nothing marks the end of the last step
        np.array(loads_ms["disk"]),
        np.array(loads_ms["memory"]),
    )


def refused_to_start(error_text: str) -> bool:
    """Whether start-up failed for lack of memory, rather than by a port clash or a cancel."""
    has_started = "Application startup complete" in error_text
    return not has_started and any(refusal in error_text for refusal in _REFUSALS)
