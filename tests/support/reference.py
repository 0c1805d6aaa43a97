"""A slow, obvious scheduler: one list of waiting requests, and every request visited every step."""

import math
from dataclasses import dataclass

from loratwin.profile import StepShape, slot_rank
from support.tracing import TracedStep


@dataclass(eq=False)
class Request:
    number: int
    arrival_s: float
    adapter: int
    prompt: int
    output: int
    generated: int = 0
    computed: int = 0
    is_decoding: bool = False
    first_token_s: float = math.nan
    finish_s: float = math.nan

    @property
    def tokens_to_compute(self):
        return self.prompt + self.generated - self.computed

    @property
    def is_done(self):
        return self.generated == self.output


class Reference:
    """Runs on construction. It leaves out reloads, which `test_reloads.py` checks."""

    def __init__(self, profile, traffic, server):
        self.profile, self.settings, self.ranks = profile, profile.engine, traffic.ranks
        self.slots, self.cpu_slots = server.slots, server.cpu_slots or len(traffic.ranks)
        self.max_rank = slot_rank(max(traffic.ranks))
        self.blocks = profile.kv_tokens(self.slots, self.max_rank) // self.settings.block_tokens - 1
        rows = zip(*(column.tolist() for column in traffic.requests), strict=True)
        self.requests = [Request(number, *row) for number, row in enumerate(rows)]
        self.waiting, self.running, self.steps = [], [], []
        self.arrived = self.turned_away = self.cpu_loads = self.disk_loads = 0
        self.on_cpu = list(range(len(self.ranks)))[-self.cpu_slots :]
        self.on_gpu = self.on_cpu[-self.slots :]
        self._run(traffic.duration_s or math.inf)

    def _run(self, duration_s):
        start_s = now_s = step_ms = 0.0
        while True:
            self._receive(start_s if self.settings.async_scheduling else now_s)
            if not (self.waiting or self.running):
                if self.arrived == len(self.requests):
                    return
                start_s = now_s = max(now_s, self.requests[self.arrived].arrival_s)
                step_ms = 0.0
                continue
            hidden_ms = step_ms if self.settings.async_scheduling else 0.0
            tokens, step_ms, load_ms = self._schedule()
            start_s, now_s = now_s, now_s + (step_ms + max(0.0, load_ms - hidden_ms)) / 1000
            if now_s > duration_s:
                self._receive(duration_s)
                return
            self._complete(tokens, now_s)

    def _receive(self, until_s):
        while self.arrived < len(self.requests):
            request = self.requests[self.arrived]
            if request.arrival_s > until_s:
                return
            self.arrived += 1
            if len(self.waiting + self.running) < (self.settings.max_open_requests or math.inf):
                self.waiting.append(request)
            else:
                self.turned_away += 1

    def _blocks(self, tokens):
        return math.ceil(tokens / self.settings.block_tokens)

    def _free_blocks(self):
        return self.blocks - sum(self._blocks(request.computed) for request in self.running)

    def _fits(self, request, tokens):
        wanted = self._blocks(request.computed + tokens) - self._blocks(request.computed)
        return wanted <= self._free_blocks()

    def _adapters(self):
        holds_slot = self.settings.finishing_holds_slot
        return {r.adapter for r in self.running if holds_slot or not r.is_done} - {-1}

    def _schedule(self):
        tokens, budget, preemptions, decode_tokens = {}, self.settings.max_batched_tokens, 0, 0
        for request in list(self.running):
            if request.is_done or budget == 0:
                continue
            chunk = min(request.tokens_to_compute, budget)
            while request in self.running and not self._fits(request, chunk):
                self._preempt(self.running.pop())
                preemptions += 1
            if request not in self.running:
                break
            decode_tokens += request.is_decoding
            request.computed += chunk
            tokens[request], budget = chunk, budget - chunk
        skipped, load_ms = (0, 0) if preemptions else self._admit(tokens, budget)
        by_number = {request.number: count for request, count in tokens.items()}
        self.steps.append(TracedStep(by_number, preemptions, self._free_blocks()))
        shape = StepShape(
            slots=self.slots,
            max_rank=self.max_rank,
            decode_tokens=decode_tokens,
            prefill_tokens=sum(tokens.values()) - decode_tokens,
            context_tokens=sum(request.computed for request in tokens),
            adapters=len(self._adapters()),
            waiting=len(self.waiting),
            skipped=skipped,
        )
        step_ms = self.profile.step.step_ms(shape, self.settings.graph_tokens) if tokens else 0
        return tokens, step_ms, load_ms

    def _preempt(self, request):
        if not request.is_done:
            request.computed = 0
            self.waiting.insert(0, request)
        if not request.is_done or self.settings.finishing_holds_slot:
            self._touch(request.adapter)

    def _admit(self, tokens, budget):
        load_ms, stopped_at = 0.0, None
        if budget == 0 or len(self.running) == self.settings.max_sequences:
            return 0, load_ms
        for request in list(self.waiting):
            if self._is_blocked(request):
                continue
            chunk = min(request.tokens_to_compute, budget)
            whole = self.settings.reserve_whole_sequence
            if not self._fits(request, request.tokens_to_compute if whole else chunk):
                stopped_at = request
                break
            self.waiting.remove(request)
            self.running.append(request)
            load_ms += self._load(request.adapter)
            request.computed, request.is_decoding = chunk, False
            tokens[request], budget = chunk, budget - chunk
            if budget == 0 or len(self.running) == self.settings.max_sequences:
                stopped_at = request
                break
        return self._estimate_skipped(stopped_at), load_ms

    def _is_blocked(self, request):
        adapters = self._adapters()
        return request.adapter not in adapters | {-1} and len(adapters) == self.slots

    def _estimate_skipped(self, stopped_at):
        blocked = [request for request in self.waiting if self._is_blocked(request)]
        if not blocked or stopped_at is None:
            return len(blocked)
        oldest = blocked[0].number
        return len(blocked) * max(0, stopped_at.number - oldest) / (self.arrived - oldest)

    def _load(self, adapter):
        if adapter == -1 or adapter in self.on_gpu:
            return 0.0
        load_ms = self.profile.load.from_cpu_ms(self.ranks[adapter])
        self.cpu_loads += 1
        if adapter not in self.on_cpu:
            load_ms += self.profile.load.from_disk_ms(self.ranks[adapter])
            self.disk_loads += 1
            self.on_cpu.append(adapter)
        self.on_gpu.append(adapter)
        for cache, size in ((self.on_gpu, self.slots), (self.on_cpu, self.cpu_slots)):
            if len(cache) > size:
                cache.remove(next(idle for idle in cache if idle not in self._adapters()))
        return load_ms

    def _touch(self, adapter):
        for cache in (self.on_gpu, self.on_cpu):
            if adapter in cache:
                cache.append(cache.pop(cache.index(adapter)))

    def _complete(self, tokens, now_s):
        self._drop_done()  # only async scheduling has left any
        for request in reversed(tokens):
            if request.tokens_to_compute == 0:
                request.generated += 1
                request.is_decoding = True
                if request.generated == 1:
                    request.first_token_s = now_s
                if request.is_done:
                    request.finish_s = now_s
                    self._touch(request.adapter)
        if not self.settings.async_scheduling:
            self._drop_done()

    def _drop_done(self):
        for request in [request for request in reversed(self.running) if request.is_done]:
            self.running.remove(request)
            if self.settings.finishing_holds_slot:
                self._touch(request.adapter)
