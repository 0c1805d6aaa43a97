"""The logs and time series of the authors' client, vLLM and twin. Damage raises ValueError."""

import io
import json
import re
import tokenize
from dataclasses import dataclass

import numpy as np
import pandas as pd

_FIGURES = {
    "finished": "Successful requests",
    "duration_s": "Benchmark duration (s)",
    "prompt_tokens": "Total input tokens",
    "prompt_tok_s": "Input token throughput (tok/s)",
    "output_tok_s": "Output token throughput (tok/s)",
    "mean_ttft_ms": "Mean TTFT (ms)",
    "p50_ttft_ms": "Median TTFT (ms)",
    "p99_ttft_ms": "P99 TTFT (ms)",
    "mean_tpot_ms": "Mean TPOT (ms)",
    "p99_tpot_ms": "P99 TPOT (ms)",
    "mean_itl_ms": "Mean ITL (ms)",
    "p50_itl_ms": "Median ITL (ms)",
}
_SETTING = re.compile(
    r"(max-num-seqs|max-loras|max-lora-rank|restrict_loras|synthetic_output_length)=\"?(\d{1,6})"
)
_POOL = re.compile(
    r"Prompts retrieved: ([1-9]\d*) \. Total input tokens: (\d+) \. Total output tokens: (\d+)"
)
_PAPER_FIGURES = {
    "paper_total_tok_s": "total_throughput",
    "paper_itl_ms": "itl",
    "paper_ttft_ms": "ttft",
    "paper_wall_s": "duration",
}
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
SERIES = ("time", "num_running", "num_waiting", "num_preempted", "gpu_cache_usage_perc")


@dataclass(frozen=True)
class ClientLog:
    """A benchmark that ran to its end."""

    settings: dict[str, int]
    figures: dict[str, float]
    # Mean prompt and output of the requests that an open-loop run drew from.
    pool_tokens: tuple[float, float] | None
    # How many adapters the server offered to that run.
    adapters: int | None


def parse_client_log(text: str) -> ClientLog | None:
    """None if the job ended without a result."""
    head, found, results = text.rpartition("= Serving Benchmark ")
    if not found:
        return None
    figures = {}
    for name, label in _FIGURES.items():
        match = re.search(rf"^{re.escape(label)}: +(\d+(?:\.\d+)?) *\r?\n", results, re.MULTILINE)
        if not match:
            raise ValueError(f"its results lack {label!r}")
        figures[name] = float(match[1])
    if not figures["finished"]:
        return None
    arguments = re.search(r"^Namespace\(.*", head, re.MULTILINE)
    if not arguments:
        raise ValueError("it lacks the client's arguments")
    pool = _POOL.search(head)
    adapters = re.search(r"Number of adapters: ([1-9]\d{0,5})\b", head)
    return ClientLog(
        {name: int(value) for name, value in _SETTING.findall(arguments[0])},
        figures,
        (int(pool[2]) / int(pool[1]), int(pool[3]) / int(pool[1])) if pool else None,
        int(adapters[1]) if adapters else None,
    )


def parse_paper_log(text: str) -> dict[str, float] | None:
    """What the paper's twin predicted, or None if it did not finish."""
    _, found, rest = text.partition("#Simulation results")
    if not found:
        return None
    results, _ = json.JSONDecoder().raw_decode(rest.lstrip())
    try:
        return {name: float(results[key]) for name, key in _PAPER_FIGURES.items()}
    except (KeyError, TypeError) as error:
        raise ValueError(f"its results lack a figure: {error}") from error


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


def parse_series(content: bytes) -> np.ndarray:
    """A .npy vector of numbers. np.load would allocate whatever size the header claims."""
    stream = io.BytesIO(content)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("it is not a version 1.0 .npy file")
    try:
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    except (SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError("its header cannot be read") from error
    if len(shape) != 1 or dtype.kind not in "fiu":
        raise ValueError("it is not a vector of numbers")
    values = np.frombuffer(stream.read(), dtype).astype(float, copy=False)
    if len(values) != shape[0] or not np.isfinite(values).all():
        raise ValueError("some of its values are missing")
    return values


def series_figures(series: dict[str, np.ndarray], duration_s: float) -> dict[str, float]:
    if missing := [name for name in SERIES if name not in series]:
        raise ValueError(f"it lacks {missing[0]}.npy")
    time_s, running, waiting, preempted, kv_share = (series[name] for name in SERIES)
    if len(time_s) < 2 or any(len(series[name]) != len(time_s) for name in SERIES):
        raise ValueError("its time series are empty or differ in length")
    if (np.diff(time_s) <= 0).any():
        raise ValueError("time.npy runs backwards")

    # Polling starts before the run and ends after it, and slows down under load.
    first = int(np.argmax(running > 1)) if running.max() > 1 else 0
    edges_s = np.concatenate([time_s[:1], (time_s[1:] + time_s[:-1]) / 2, time_s[-1:]])
    weights_s = np.diff(edges_s.clip(edges_s[first], edges_s[first] + duration_s))
    if not weights_s.any():
        raise ValueError("its time series miss the run")
    return {
        "mean_running": float(np.average(running, weights=weights_s)),
        "mean_waiting": float(np.average(waiting, weights=weights_s)),
        "max_waiting": float(waiting.max()),
        "mean_kv_share": float(np.average(kv_share, weights=weights_s)),
        "preemptions": float(preempted.max()),
    }
