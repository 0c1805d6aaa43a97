"""Time vLLM's LoRA kernels, adapter loads and per-step metadata on one CUDA GPU.

Needs torch, Triton, psutil and vLLM's Python files, but neither loratwin nor a working vLLM.
Rows are appended to one CSV for each table as they come; `docs/lora-kernels.md` has the columns.
"""

import argparse
import csv
import functools
import itertools
import math
import multiprocessing
import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import triton
from shapes import MODELS, Model, Step
from vllm_lora import DEVICE, DTYPE, MAX_TOKENS, Vllm

Row = dict[str, Any]
MIB = 2**20
RANKS = (8, 16, 32, 64, 128)
MAX_SLOTS_TIMES_RANK = 16384  # For Llama-3.1-8B, these slots alone take 80 GiB.
ROTATED_LAYERS = 8


def plan_steps(model: str, is_full: bool, can_specialize: bool) -> list[Step]:
    """A grid of steps, and random ones between its points on which to test a formula."""
    if is_full:
        counts, ranks = (1, 4, 16, 64, 128, 384), RANKS
        tokens = (1, 8, 32, 64, 120, 128, 256, 512, 2048, 8192)
    else:
        counts, ranks, tokens = (1, 16, 128), (8, 32, 128), (1, 32, 120, 128, 512, 2048)
    steps = []
    for step in itertools.starmap(Step, itertools.product(counts, ranks, tokens, (0, *counts))):
        if step.adapters > min(step.slots, step.tokens) or (
            step.adapters == 0 and step.max_rank != 32
        ):
            continue
        steps.append(step)
        if step.adapters == 16 and step.slots in (16, 128) and step.tokens >= 512:
            steps += [step._replace(layout=layout) for layout in ("contiguous", "skewed")]
        if can_specialize and step.slots == 128 and step.adapters in (1, 16, 64):
            steps.append(step._replace(specialize=1))

    draws = random.Random(model)

    def draw(most: int) -> int:
        return round(math.exp(draws.uniform(0, math.log(most))))

    for _ in range(25 if is_full else 12):
        slots, rank = draw(384), draws.choice(RANKS)
        for _ in range(5):
            count = draw(MAX_TOKENS)
            layout = draws.choice(("interleaved", "contiguous", "skewed"))
            adapters = draws.randint(1, min(slots, count))
            steps.append(Step(slots, rank, count, adapters, layout, sample="random"))
    return sorted({step for step in steps if step.slots * step.max_rank <= MAX_SLOTS_TIMES_RANK})


def random_tensor(*shape: int, dtype: torch.dtype = DTYPE) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


class GraphTimer:
    """Captures work as a CUDA graph, and times its replays with nothing of it left in L2."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.filler = random_tensor(128 * MIB, dtype=torch.float32)

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            graph.capture_begin()
            work()
            graph.capture_end()
        return graph

    def median_us(self, graph: torch.cuda.CUDAGraph) -> float:
        repeats = 7 if self._replay_us(graph, 1)[0] < 3000 else 3
        return statistics.median(self._replay_us(graph, repeats))

    def time_us(self, work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            work()
        return self.median_us(self.capture(work))

    def _replay_us(self, graph: torch.cuda.CUDAGraph, repeats: int) -> list[float]:
        spans = [(new_event(), new_event()) for _ in range(repeats)]
        for start, end in spans:
            self.filler.sum()  # Evicts L2 without dirtying it, and hides the graph's launch.
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in spans]


def new_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


class Decoder:
    """The LoRA layers of some decoder layers, each with random weights of its own."""

    def __init__(self, vllm: Vllm, model: Model, slots: int, max_rank: int, depth: int) -> None:
        vllm.forget_layers()
        torch.cuda.empty_cache()
        self.vllm, self.projections, self.max_rank = vllm, model.projections, max_rank
        self.layers = [
            vllm.new_layer(projection, slots, max_rank)
            for _ in range(depth)
            for projection in self.projections
        ]
        for layer in self.layers:
            for weights in (*layer.lora_a_stacked, *layer.lora_b_stacked):
                weights.normal_(std=0.02)
        self.wrappers = [vllm.new_wrapper(slots, specialize) for specialize in (False, True)]
        # The first call on each layer uploads its pointers, which a graph must not capture.
        self.set_step(Step(slots, max_rank, tokens=1, adapters=1))
        self.add_lora(depth)

    def set_step(self, step: Step) -> None:
        self.wrapper = self.wrappers[step.specialize]
        self.vllm.set_batch(self.wrapper, step.token_ids, step.token_ids[:1])
        self.tensors = [
            (
                random_tensor(step.tokens, p.inputs),
                random_tensor(len(p.outputs), step.tokens, self.max_rank, dtype=torch.float32),
                random_tensor(step.tokens, sum(p.outputs)),
            )
            for p in self.projections
        ]

    def calls(self, depth: int) -> Iterator[tuple[Any, tuple[torch.Tensor, ...]]]:
        return zip(self.layers, self.tensors * depth, strict=False)

    def add_lora(self, depth: int) -> None:
        for layer, (x, _, y) in self.calls(depth):
            self.vllm.add_lora(self.wrapper, layer, x, y)

    def shrink(self, depth: int) -> None:
        for layer, (x, buffer, _) in self.calls(depth):
            self.vllm.shrink(self.wrapper, layer, x, buffer)

    def expand(self, depth: int) -> None:
        for layer, (_, buffer, y) in self.calls(depth):
            self.vllm.expand(self.wrapper, layer, buffer, y)


def measure_kernels(vllm: Vllm, model: Model, steps: list[Step]) -> Iterator[Row]:
    timer = GraphTimer()
    for (slots, max_rank), group in itertools.groupby(steps, key=lambda step: step[:2]):
        decoder = Decoder(vllm, model, slots, max_rank, ROTATED_LAYERS)
        for step in group:
            depth = ROTATED_LAYERS if step.tokens * step.slots <= 16384 else 2
            # A step without adapters replays a graph that was captured with one.
            decoder.set_step(step._replace(adapters=max(step.adapters, 1)))
            decoder.add_lora(1)
            parts = {"shrink": decoder.shrink, "expand": decoder.expand, "layer": decoder.add_lora}
            graphs = {n: timer.capture(functools.partial(f, depth)) for n, f in parts.items()}
            if step.adapters == 0:
                vllm.set_batch(decoder.wrapper, step.token_ids, [0])
            times = {f"{name}_us": timer.median_us(graph) / depth for name, graph in graphs.items()}
            yield step._asdict() | times
            del parts, graphs
            if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 8192 * MIB:
                torch.cuda.empty_cache()  # Each graph leaves its private pool behind.
        del decoder


def check_kernels(vllm: Vllm, model: Model) -> Iterator[Row]:
    """The worst relative error of a projection against plain float64 products."""
    for max_rank, tokens in itertools.product(RANKS, (33, 512)):
        decoder = Decoder(vllm, model, 4, max_rank, depth=1)
        decoder.set_step(Step(4, max_rank, tokens, adapters=4))
        ids = torch.arange(tokens, device=DEVICE) % 5  # A fifth of the tokens have no adapter.
        vllm.set_batch(decoder.wrapper, ids.tolist(), [1])
        errors = []
        for layer, (x, _, y) in decoder.calls(1):
            before = y.mul_(0.1).double()
            added = torch.zeros_like(before)
            for slot in range(4):
                rows = ids == slot + 1
                pairs = zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)
                parts = [
                    x[rows].double() @ a[slot, 0].double().T @ b[slot, 0].double().T
                    for a, b in pairs
                ]
                added[rows] = torch.cat(parts, dim=1)
            vllm.add_lora(decoder.wrapper, layer, x, y)
            errors.append((y - before - added).norm() / added.norm())
        error = torch.stack(errors).max().item()
        yield {"max_rank": max_rank, "tokens": tokens, "relative_error": error}


def measure_gemms(vllm: Vllm, model: Model) -> Iterator[Row]:
    """The base model's products, alone and with LoRA's kernels between them as in a server."""
    timer, depth = GraphTimer(), 4
    decoder = Decoder(vllm, model, slots=16, max_rank=32, depth=depth)
    weights = [random_tensor(sum(p.outputs), p.inputs) / 64 for p in model.projections * depth]

    def forward(only: int | None = None, with_lora: bool = False) -> None:
        for index, (layer, (x, _, y)) in enumerate(decoder.calls(depth)):
            if only in (None, index % len(model.projections)):
                torch.mm(x, weights[index].T, out=y)
            if with_lora:
                vllm.add_lora(decoder.wrapper, layer, x, y)

    for tokens in (1, 8, 16, 32, 64, 120, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192):
        decoder.set_step(Step(16, 32, tokens, adapters=min(tokens, 16)))
        works = {p.name: functools.partial(forward, i) for i, p in enumerate(model.projections)}
        works["base"] = forward
        works["lora"] = functools.partial(decoder.add_lora, depth)
        works["both"] = functools.partial(forward, with_lora=True)
        yield {"tokens": tokens} | {f"{n}_us": timer.time_us(f) / depth for n, f in works.items()}


def host_and_total_ms(work: Callable[[], object], repeats: int) -> Row:
    """Median times until the call returns, and until the GPU has finished too."""
    host_ms, total_ms = [], []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start_s = time.perf_counter()
        work()
        host_ms.append(1000 * (time.perf_counter() - start_s))
        torch.cuda.synchronize()
        total_ms.append(1000 * (time.perf_counter() - start_s))
    return {"host_ms": statistics.median(host_ms[1:]), "total_ms": statistics.median(total_ms[1:])}


def queued_gpu_ms(work: Callable[[], object]) -> float:
    """The GPU's time for work that was all queued beforehand, so that it never awaits the host."""
    start, end = new_event(), new_event()
    torch.cuda._sleep(20_000_000)  # In cycles: about 10 ms.
    start.record()
    work()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def set_loras(layers: list[tuple[Any, tuple[Any, ...]]]) -> None:
    for layer, weights in layers:
        layer.set_lora(1, *weights)


def reset_loras(layers: list[tuple[Any, tuple[Any, ...]]]) -> None:
    for layer, _ in layers:
        layer.reset_lora(1)


def measure_loads(vllm: Vllm, model: Model) -> Iterator[Row]:
    """Copy a whole adapter from pinned memory into a slot."""
    projections = model.projections * model.layers
    for rank in RANKS:
        weights = [vllm.pinned_weights(projection, rank) for projection in projections]
        for max_rank in sorted({rank, max(rank, 32), max(RANKS)}):
            slots = [vllm.new_layer(projection, 2, max_rank) for projection in projections]
            layers = list(zip(slots, weights, strict=True))
            row = {"rank": rank, "max_rank": max_rank, "size_mib": model.adapter_bytes(rank) / MIB}
            row |= host_and_total_ms(functools.partial(set_loras, layers), repeats=9)
            # CUDA's launch queue cannot hold a whole adapter's calls, so they go in parts.
            parts = [layers[start : start + 32] for start in range(0, len(layers), 32)]
            row["gpu_ms"] = sum(queued_gpu_ms(functools.partial(set_loras, p)) for p in parts)
            reset = host_and_total_ms(functools.partial(reset_loras, layers), repeats=9)
            yield row | {"reset_host_ms": reset["host_ms"]}


def measure_pinning(vllm: Vllm, model: Model) -> Iterator[Row]:
    """The host memory that one more pinned adapter takes, by torch's count and by the system's."""

    def used_mib() -> tuple[float, float]:
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return pinned / MIB, psutil.Process().memory_info().rss / MIB

    projections = model.projections * model.layers
    for rank in (8, 16, 24, 32, 64):
        torch._C._host_emptyCache()
        adapters = [[vllm.pinned_weights(p, rank) for p in projections]]
        before = used_mib()
        adapters += [[vllm.pinned_weights(p, rank) for p in projections] for _ in range(2)]
        pinned, resident = ((new - old) / 2 for new, old in zip(used_mib(), before, strict=True))
        del adapters
        size = model.adapter_bytes(rank) / MIB
        yield {"rank": rank, "size_mib": size, "pinned_mib": pinned, "resident_mib": resident}


def measure_metadata(vllm: Vllm) -> Iterator[Row]:
    """The wrapper's `update_metadata`, which runs before each step whose batch has changed."""
    for slots, tokens in itertools.product((1, 16, 128, 384), (1, 32, 128, 512, 2048, 8192)):
        wrapper = vllm.new_wrapper(slots)
        for adapters in (0, min(slots, tokens)):
            ids = Step(slots, 0, tokens, adapters).token_ids
            work = functools.partial(vllm.set_batch, wrapper, ids, ids[:256])
            row = {"slots": slots, "tokens": tokens, "adapters": adapters}
            yield row | host_and_total_ms(work, repeats=15)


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
