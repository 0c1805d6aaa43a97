"""The logs of the authors' load client, and of their own twin. Damage raises ValueError."""

import json
import re
from dataclasses import dataclass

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
