"""A slow, obvious scheduler: one list of waiting requests, and every request visited every step."""

import math
from dataclasses import dataclass, field

from loratwin.core.profile import StepShape, slot_rank
from support.reference_blocks import BlockPool
from support.tracing import TracedStep


@dataclass(eq=False)
class Request:
    number: int
    arrival_s: float
    adapter: int
    prompt: int
    output: int
    shared: tuple = ()  # the leading tokens that others may have too
    blocks: list = field(default_factory=list)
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
        self.pool = BlockPool(
            profile.kv_tokens(self.slots, self.max_rank) // self.settings.block_tokens - 1,
            self.settings.block_tokens,
            caching=server.prefix_caching,
            unkeyed_first=self.settings.vllm_version != "0.8.5",
        )
        self.concurrency, self.done_s, self.last_sent_s = traffic.concurrency, [], 0.0
        rows = zip(*(column.tolist() for column in traffic.requests), strict=True)
        self.requests = [Request(number, *row) for number, row in enumerate(rows)]
        for request, shared in zip(self.requests, traffic.shared, strict=True):
            request.shared = shared[: request.prompt]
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
                start_s = now_s = max(now_s, self._next_sent_s())
                if now_s >= duration_s and self._next_sent_s() >= duration_s:
                    return
                step_ms = 0.0
                continue
            hidden_ms = step_ms if self.settings.async_scheduling else 0.0
            tokens, step_ms, load_ms = self._schedule()
            start_s, now_s = now_s, now_s + (step_ms + max(0.0, load_ms - hidden_ms)) / 1000
            if now_s > duration_s:
                self._receive(math.nextafter(duration_s, 0))
                return
            self._complete(tokens, now_s)

    def _receive(self, until_s):
        while self.arrived < len(self.requests):
            request = self.requests[self.arrived]
            if self._next_sent_s() > until_s:
                return
            request.arrival_s = self.last_sent_s = self._next_sent_s()
            self.arrived += 1
            if len(self.waiting + self.running) < (self.settings.max_open_requests or math.inf):
                self.waiting.append(request)
            else:
                self.turned_away += 1
                self.done_s.append(request.arrival_s)

    def _next_sent_s(self):
        must_be_done = self.arrived + 1 - (self.concurrency or math.inf)
        if must_be_done > len(self.done_s):
            return math.inf
        free_s = self.done_s[must_be_done - 1] if must_be_done > 0 else 0.0
        return max(self.requests[self.arrived].arrival_s, self.last_sent_s, free_s)

    def _compute(self, request, chunk):
        """Returns the pairs of a new token and an earlier one that the costs do not include."""
        free_tokens = self.profile.prefill_attention.free_tokens
        places = range(max(request.computed, free_tokens), request.computed + chunk)
        request.computed += chunk
        self.pool.grow(request, request.computed)
        # With async scheduling, the token that a decode takes in has not come back yet.
        is_unknown = request.is_decoding and self.settings.async_scheduling
        self.pool.publish(request, request.computed - is_unknown)
        return 0 if request.is_decoding else sum(place - free_tokens + 0.5 for place in places)

    def _adapters(self):
        holds_slot = self.settings.finishing_holds_slot
        return {r.adapter for r in self.running if holds_slot or not r.is_done} - {-1}

    def _schedule(self):
        tokens, budget, preemptions, decode_tokens = {}, self.settings.max_batched_tokens, 0, 0
        self.hits, self.pairs = {}, 0
        for request in list(self.running):
            if request.is_done or budget == 0:
                continue
            chunk = min(request.tokens_to_compute, budget)
            while request in self.running and not self.pool.fits(request, request.computed + chunk):
                self._preempt(self.running.pop())
                preemptions += 1
            if request not in self.running:
                break
            decode_tokens += request.is_decoding
            self.pairs += self._compute(request, chunk)
            tokens[request], budget = chunk, budget - chunk
        skipped, load_ms = (0, 0) if preemptions else self._admit(tokens, budget)
        by_number = {request.number: count for request, count in tokens.items()}
        self.steps.append(TracedStep(by_number, preemptions, len(self.pool.free), self.hits))
        shape = StepShape(
            slots=self.slots,
            max_rank=self.max_rank,
            decode_tokens=decode_tokens,
            prefill_tokens=sum(tokens.values()) - decode_tokens,
            context_tokens=sum(request.computed for request in tokens),
            adapters=len(self._adapters()),
            waiting=len(self.waiting),
            skipped=skipped,
            prefill_pairs=self.pairs,
        )
        step_ms = self.profile.step_ms(shape) if tokens else 0
        return tokens, step_ms, load_ms

    def _preempt(self, request):
        self.pool.release(request)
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
            hit = self.pool.look_up(request, request.tokens_to_compute - 1)
            hit_tokens = len(hit) * self.settings.block_tokens
            chunk = min(request.tokens_to_compute - hit_tokens, budget)
            whole = self.settings.reserve_whole_sequence
            must_fit = request.tokens_to_compute if whole else hit_tokens + chunk
            if not self.pool.fits(request, must_fit, hit):
                stopped_at = request
                break
            self.waiting.remove(request)
            self.running.append(request)
            load_ms += self._load(request.adapter)
            self.pool.take(request, hit)
            self.hits |= {request.number: hit_tokens} if hit else {}
            request.computed, request.is_decoding = hit_tokens, False
            self.pairs += self._compute(request, chunk)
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
                    self.done_s.append(now_s + self.profile.step.frontend_ms / 1000)
                    self._touch(request.adapter)
        if not self.settings.async_scheduling:
            self._drop_done()

    def _drop_done(self):
        done = [request for request in self.running if request.is_done]
        for request in done:
            self.pool.publish(request, request.computed)
            self.pool.release(request)
        for request in reversed(done):
            self.running.remove(request)
            if self.settings.finishing_holds_slot:
                self._touch(request.adapter)
