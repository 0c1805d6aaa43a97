"""Fit formulas to the measured LoRA times, print their costs and held-out errors, and draw."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from draw_lora import draw
from formulas import count, fit, kernel_terms, load_terms, twin_terms

ROOT = Path(__file__).parents[2]
FITTED_MODEL = "llama-3.1-8b"


def print_costs(title: str, costs_us: pd.Series) -> None:
    print(f"  {title}, µs per:", ", ".join(f"{name} {us:.3g}" for name, us in costs_us.items()))


def print_errors(predicted: pd.Series, measured: pd.Series, parts: pd.Series) -> None:
    for part, errors in (predicted / measured - 1).abs().groupby(parts):
        print(f"    {part}: {len(errors)} rows, mean {errors.mean():.1%}, worst {errors.max():.1%}")


def split(rows: pd.DataFrame) -> pd.Series:
    """Whether each row is fitted, or why it is held out."""
    parts = pd.Series("fitted", rows.index)
    if "sample" in rows:
        parts[rows["sample"] == "random"] = "held out, random steps"
    return parts.where(rows.model == FITTED_MODEL, "held out, other models")


def report_kernels(rows: pd.DataFrame) -> None:
    parts = split(rows)
    is_fitted = parts == "fitted"
    for title, terms in (("Block formula", kernel_terms), ("The twin's terms", twin_terms)):
        counts = count(terms, rows)
        costs_us = fit(counts[is_fitted], rows.layer_us[is_fitted])
        print_costs(title, costs_us)
        print_errors(counts @ costs_us, rows.layer_us, parts)


def report_loads(rows: pd.DataFrame) -> None:
    """The host queues copies while the GPU runs them, so a load takes the longer of the two."""
    parts, counts = split(rows), count(load_terms, rows)
    is_fitted = parts == "fitted"
    host_us = fit(counts[is_fitted].drop(columns="MB"), 1000 * rows.host_ms[is_fitted])
    gpu_us = fit(counts[is_fitted], 1000 * rows.gpu_ms[is_fitted])
    print_costs("Host", host_us)
    print_costs("GPU", gpu_us)
    total_us = np.maximum(counts[host_us.index] @ host_us, counts @ gpu_us)
    print_errors(total_us / 1000, rows.total_ms, parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT / "resources" / "lora-kernels")
    parser.add_argument("--figure", type=Path, help="PNG to draw for the first GPU and vLLM")
    args = parser.parse_args()
    try:
        kernels, loads, machines = (
            pd.read_csv(args.folder / f"{name}.csv") for name in ("kernels", "loads", "machines")
        )
    except OSError as error:
        raise SystemExit(f"Cannot read {error.filename}: measure_lora.py writes it.") from error

    for name, table, report in (
        ("Kernels", kernels[kernels.specialize == 0], report_kernels),
        ("Loads", loads, report_loads),
    ):
        for (gpu, vllm), rows in table.groupby(["gpu", "vllm"], sort=False):
            print(f"{name} on {gpu}, vLLM {vllm}")
            if (rows.model == FITTED_MODEL).any():
                report(rows)
            else:
                print(f"  Not fitted: {FITTED_MODEL} was not measured.")
    if args.figure:
        draw(kernels, loads, machines, FITTED_MODEL, args.figure)


if __name__ == "__main__":
    main()
