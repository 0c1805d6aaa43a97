"""A tiny data set in the authors' formats, with invented round numbers."""

import tarfile

import numpy as np

from loratwin.measure.published.layout import TESTBEDS, TREES

MODEL = "llama-3.1-8b-instruct"
NAME = "h100-64gb-llama-3.1-8b"
FIT = "rank_16_rates_0.4_0.2_0.1"
TEST = "rate_30-20-10_size_8-8-16"
REFUSAL = "ValueError: No available memory for the cache blocks.\n"
STARTED = "INFO [kv.py:1] GPU KV cache size: 50,000 tokens\n"
LORA = '--max-num-seqs=8 --max-loras="6" --max-lora-rank=8'


def folder(root, tree, case, model=MODEL):
    path = root / TREES[tree].root / model / case
    path.mkdir(parents=True, exist_ok=True)
    return path


def client_log(arguments="", head="", finished=16, prompt_tokens=80, tok_s=150):
    figures = {
        "Successful requests": finished,
        "Benchmark duration (s)": 100,
        "Total input tokens": prompt_tokens,
        "Input token throughput (tok/s)": tok_s,
        "Output token throughput (tok/s)": tok_s,
    }
    for metric, value in {"TTFT": 50, "TPOT": 20, "ITL": 30}.items():
        for extra, statistic in enumerate(("Mean", "Median", "P99")):
            figures[f"{statistic} {metric} (ms)"] = value + extra
    lines = "".join(f"{label}:    {value}   \n" for label, value in figures.items())
    return f"Namespace({arguments})\n{head}===== Serving Benchmark Result =====\n{lines}"


def run_log(adapters=4, tok_s=150):
    pool = "Prompts retrieved: 10 . Total input tokens: 2000 . Total output tokens: 1000\n"
    return client_log(head=f"Number of adapters: {adapters}\n{pool}", tok_s=tok_s)


def write_run(path, waiting=0):
    (path / "log_5.out").write_text(run_log())
    series = {
        "time": [0, 10, 20, 30, 90, 110, 130],
        "num_running": [0, 2, 2, 2, 12, 0, 0],
        "num_waiting": [0, 0, 0, 0, waiting, 0, 0],
        "num_preempted": [0, 0, 1, 3, 3, 3, 3],
        "gpu_cache_usage_perc": [0, 0.5, 0.5, 0.5, 0.5, 0.5, 0],
    }
    for name, values in series.items():
        np.save(path / f"{name}.npy", np.array(values, float))


def server_log(events):
    """An event is a step (adapters, tokens or None, ms) or a load ("disk" or "memory", ms)."""
    lines, time_s, total_s = [STARTED], 100.0, {"disk": 0.0, "memory": 0.0}
    for first, *rest in [*events, (0, 0, 0)]:
        if first in total_s:
            total_s[first] += rest[0] / 1e3
            lines.append(
                f"INFO [w.py:1] Total loads from {first}: 1. "
                f"Total loading time from {first}: {total_s[first]} seconds.\n"
            )
            continue
        tokens = "" if rest[0] is None else f" Batched tokens: {rest[0]}"
        lines.append(
            f"INFO [s.py:1] Timestamp: {time_s}. Scheduler time: 1e-05 seconds. "
            f"Unique adapters by batch: {first}.{tokens}\n"
        )
        time_s += rest[1] / 1e3
    return "".join(lines)


def write_benchmark(path, arguments, events, output_tokens=20, **figures):
    arguments += f", synthetic_output_length={output_tokens}"
    (path / "log_1.out").write_text(client_log(arguments, **figures))
    (path / "server_out.log").write_text(server_log(events))


def write_checkout(root):
    for model in TESTBEDS:
        _write_runs(root, model)
        _write_benchmarks(root, model)
    return root


def _write_runs(root, model):
    write_run(folder(root, "fit", f"{FIT}/_2_4_16_", model))
    write_run(folder(root, "test", f"{TEST}/_3_4_16_", model), waiting=21_000)
    (folder(root, "test", f"{TEST}/_7_7_16_", model) / "server_err.log").write_text(REFUSAL)
    clash = folder(root, "test", f"{TEST}/_2_4_16_", model)
    (clash / "server_err.log").write_text("OSError: Address already in use\n")
    (folder(root, "paper", f"{FIT}/_2_4_16_", model) / "log_9.out").write_text(
        '#Simulation results\n{"total_throughput": 333, "itl": 2, "ttft": 3, "duration": 4}\n#Debug'
    )
    (folder(root, "capacity", "_2_16_", model) / "server_out.log").write_text(STARTED)
    (folder(root, "capacity", "_7_16_", model) / "server_err.log").write_text(REFUSAL)


def _write_benchmarks(root, model):
    trial = [(0, None, 900), *[(0, None, 10)] * 19, (0, None, 5000)]
    write_benchmark(
        folder(root, "backbone", "output/_8__1_20", model),
        "--max-num-seqs=8",
        trial + [(0, None, 13)] * 40,
    )
    trial = [(1, 5, 900), *[(1, 1, 15)] * 19, (0, 0, 5000)]
    write_benchmark(
        folder(root, "overhead", "overhead_small/output/_8_6_8__1_20_4", model),
        f"{LORA}, restrict_loras=4",
        trial + [(4, 8, 25), (4, 8, 25), (4, 16, 40), (4, 15, 99)] * 12 + [(4, 8, 9000)],
    )
    request = [(1, None, 24), ("memory", 7), (1, None, 14), (0, None, 1)]
    write_benchmark(
        folder(root, "loading", "adapter_rank_8/_16_", model),
        "--max-loras=1 --max-lora-rank=16",
        [("disk", 60), ("memory", 50)] * 13 + request * 12,
    )


def write_archive(checkout, path, leading_folder="."):
    with tarfile.open(path, "w:xz", preset=0) as archive:
        archive.add(checkout, leading_folder)
    return path
