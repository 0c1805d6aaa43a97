"""Time vLLM's LoRA kernels, adapter loads and per-step metadata on one CUDA GPU.

Needs torch, Triton, psutil and vLLM's Python files, but neither loratwin nor a working vLLM.
Rows are appended to one CSV for each table as they come; `docs/lora-kernels.md` has the columns.
"""

import argparse
import csv
import functools
import itertools
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import triton
from kernel_times import Decoder, check_kernels, measure_gemms, measure_kernels, plan_steps
from load_times import measure_loads, measure_metadata, measure_pinning
from shapes import MIB, MODELS, Step
from timing import Row, queued_gpu_ms, random_tensor
from vllm_lora import Vllm


def describe_machine() -> Iterator[Row]:
    source = random_tensor(512 * MIB)
    target, pinned = torch.empty_like(source), source[: 128 * MIB].cpu().pin_memory()

    def gb_per_s(moved_bytes: int, work: Callable[[], object]) -> float:
        return moved_bytes / statistics.median(queued_gpu_ms(work) for _ in range(7)) / 1e6

    def upload() -> None:
        target[: len(pinned)].copy_(pinned, non_blocking=True)

    query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
    cpu_lines = Path("/proc/cpuinfo").read_text().splitlines()
    properties = torch.cuda.get_device_properties()
    yield {
        "device": properties.name,
        "multiprocessors": properties.multi_processor_count,
        "cpu": next((s.partition(": ")[2] for s in cpu_lines if s.startswith("model name")), ""),
        "driver": subprocess.check_output(query, text=True).strip(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "copy_gb_per_s": gb_per_s(2 * source.nbytes, lambda: target.copy_(source)),
        "upload_gb_per_s": gb_per_s(pinned.nbytes, upload),
    }


load_vllm = functools.cache(Vllm)


def compile_kernels(folder: Path | None, model: str, max_rank: int, tokens: int) -> None:
    decoder = Decoder(load_vllm(folder), MODELS[model], 1, max_rank, depth=1)
    decoder.set_step(Step(1, max_rank, tokens, adapters=1))
    decoder.add_lora(1)


def compile_in_parallel(folder: Path | None, models: list[str]) -> None:
    """Fill Triton's disk cache. It compiles anew for sizes of 1 and for multiples of 16."""
    cases = itertools.product([folder], models, (8, 16, 32), (8, 32, 128, 129))
    workers = min(12, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(compile_kernels, *case) for case in cases]:
            future.result()


def append_rows(path: Path, labels: Row, rows: Iterator[Row]) -> None:
    start_s = time.perf_counter()
    with path.open("a", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        for row in rows:
            cells = labels | row
            if file.tell() == 0:
                writer.writerow(cells)
            writer.writerow(f"{c:.5g}" if isinstance(c, float) else c for c in cells.values())
    print(path.name, *labels.values(), f"{time.perf_counter() - start_s:.0f} s", flush=True)


def main() -> None:
    tables = ("machines", "checks", "metadata", "pinning", "loads", "kernels", "gemms")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="folder of the CSVs")
    parser.add_argument("--gpu", required=True, help="short name for the gpu column")
    parser.add_argument("--vllm", type=Path, help="folder that holds vllm/ (default: installed)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--full", nargs="+", choices=MODELS, default=[], help="get the full grid")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA GPU.")

    vllm = load_vllm(args.vllm)
    args.out.mkdir(parents=True, exist_ok=True)
    if "kernels" in args.tables:
        compile_in_parallel(args.vllm, args.models)

    def kernels(name: str) -> Iterator[Row]:
        steps = plan_steps(name, name in args.full, can_specialize=not vllm.is_legacy)
        return measure_kernels(vllm, MODELS[name], steps)

    by_model = {
        "checks": check_kernels,
        "pinning": measure_pinning,
        "loads": measure_loads,
        "gemms": measure_gemms,
    }
    labels = {"gpu": args.gpu, "vllm": vllm.version}
    for table in args.tables:
        path = args.out / f"{table}.csv"
        if table == "machines":
            append_rows(path, {"gpu": args.gpu}, describe_machine())
        elif table == "metadata":
            append_rows(path, labels, measure_metadata(vllm))
        else:
            for name in args.models:
                rows = kernels(name) if table == "kernels" else by_model[table](vllm, MODELS[name])
                append_rows(path, labels | {"model": name}, rows)


if __name__ == "__main__":
    main()
