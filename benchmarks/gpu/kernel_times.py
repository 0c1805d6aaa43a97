"""Time vLLM's LoRA kernels, and check what they compute."""

import functools
import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from shapes import MIB, RANKS, Model, Step
from timing import GraphTimer, Row, random_tensor
from vllm_lora import DEVICE, MAX_TOKENS, Vllm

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
