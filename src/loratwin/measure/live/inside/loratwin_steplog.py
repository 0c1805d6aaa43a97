"""A scheduler for `--scheduler-cls` that decides as vLLM's does, and logs each step.

This file runs inside vLLM's environment, so it imports nothing from loratwin. The log's first line
describes the engine, and each later line is one step.
"""

import json
import os
import time
from itertools import chain
from typing import Any

import vllm
from vllm.v1.core.sched.scheduler import Scheduler


class StepLog(Scheduler):
    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "StepLog":
        # vLLM settles on async scheduling late, and leaves the matching base class to us.
        if not getattr(vllm_config.scheduler_config, "async_scheduling", False):
            return object.__new__(cls)
        from vllm.v1.core.sched.async_scheduler import AsyncScheduler

        return object.__new__(type("AsyncStepLog", (cls, AsyncScheduler), {}))

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self._log = os.fdopen(os.open(os.environ["LORATWIN_STEP_LOG"], os.O_WRONLY), "w", 1)
        self._in_flight: dict[int, dict[str, Any]] = {}
        self._last_adapters: set[int] = set()
        self._busy_since_s: float | None = None
        self._preemptions = 0
        self._log.write(json.dumps(_description(vllm_config, self.kv_cache_config)) + "\n")

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        running_before = list(self.running)
        start_s = time.monotonic()
        output = super().schedule(*args, **kwargs)
        schedule_ms = 1e3 * (time.monotonic() - start_s)
        decode_tokens = context_tokens = 0
        prefill_pairs = 0.0
        adapters = set()
        for request_id, tokens in output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            computed = request.num_computed_tokens  # by now with this step's tokens
            context_tokens += computed
            if tokens == 1 and computed > request.num_prompt_tokens:
                decode_tokens += 1
            else:
                prefill_pairs += tokens * (computed - tokens / 2)
            if request.lora_request:
                adapters.add(request.lora_request.lora_int_id)
        # Preemption takes the newest first, and resets its progress.
        while running_before and running_before.pop().num_computed_tokens == 0:
            self._preemptions += 1
        self._in_flight[id(output)] = {
            "start_s": start_s,
            "schedule_ms": schedule_ms,
            "decode_tokens": decode_tokens,
            "prefill_tokens": output.total_num_scheduled_tokens - decode_tokens,
            "context_tokens": context_tokens,
            "prefill_pairs": prefill_pairs,
            "adapters": len(adapters),
            "entering": len(adapters - self._last_adapters),
            "running": len(self.running),
            "waiting": self.get_num_unfinished_requests() - len(self.running),
            "skipped": self._skipped_requests(adapters),
            "kv_share": self.kv_cache_manager.usage,
        }
        self._last_adapters = adapters or self._last_adapters
        return output

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().update_from_output(scheduler_output, *args, **kwargs)
        step, end_s = self._in_flight.pop(id(scheduler_output)), time.monotonic()
        # An empty step ends after the next one's host work, so it must not restart the clock.
        if scheduler_output.total_num_scheduled_tokens:
            start_s, was_idle = step.pop("start_s"), self._busy_since_s is None
            # Steps overlap under async scheduling, so a busy engine is timed from end to end.
            step_ms = 1e3 * (end_s - (self._busy_since_s or start_s))
            step.update(end_s=end_s, step_ms=step_ms, after_idle=was_idle)
            self._log.write(json.dumps(step | {"preemptions": self._preemptions}) + "\n")
            self._busy_since_s, self._preemptions = end_s, 0
        if not self.get_num_unfinished_requests():
            self._busy_since_s = None
        return result

    def _skipped_requests(self, adapters: set[int]) -> int:
        """The waiting requests that the scan passes over for want of a slot."""
        if not self.lora_config or len(adapters) < self.lora_config.max_loras:
            return 0
        skipped = 0
        for request in chain(getattr(self, "skipped_waiting", ()), self.waiting):
            if not request.lora_request or request.lora_request.lora_int_id in adapters:
                break
            skipped += 1
        return skipped


def _description(config: Any, kv_cache: Any) -> dict[str, Any]:
    scheduler, cache, model = config.scheduler_config, config.cache_config, config.model_config
    graph_sizes = None if model.enforce_eager else config.compilation_config.cudagraph_capture_sizes
    # A block holds only one group of a token's layers. A state's block has no length of its own.
    sizes = [
        getattr(group, "kv_cache_spec", group).block_size for group in kv_cache.kv_cache_groups
    ]
    blocks_a_token = sum(
        1 / (size if size < model.max_model_len else cache.block_size) for size in sizes
    )
    return {
        "kv_tokens": round(cache.num_gpu_blocks / blocks_a_token),
        "dtype_bytes": model.dtype.itemsize,
        "engine": {
            "vllm_version": vllm.__version__.partition("+")[0],
            "block_tokens": cache.block_size,
            "max_batched_tokens": scheduler.max_num_batched_tokens,
            "max_sequences": scheduler.max_num_seqs,
            "max_model_len": model.max_model_len,
            "graph_tokens": max(graph_sizes or [0]),
            "async_scheduling": bool(getattr(scheduler, "async_scheduling", False)),
            "reserve_whole_sequence": getattr(scheduler, "scheduler_reserve_full_isl", False),
        },
    }
