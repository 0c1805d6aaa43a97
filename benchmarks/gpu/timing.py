"""Timers for work on a CUDA GPU."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from shapes import MIB
from vllm_lora import DEVICE, DTYPE

Row = dict[str, Any]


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
