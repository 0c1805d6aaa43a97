"""vLLM's own async engine loop and scheduler, with the step log, on a made-up GPU and clock.

It runs in a vLLM environment, so it imports nothing of loratwin. `SETUP.json` describes the server.
Each line of standard input is a round of traffic, and is answered with its requests' times.
"""

import json
import os
import random
import sys
import tempfile
from collections import deque
from contextlib import nullcontext
from itertools import count, cycle
from pathlib import Path
from types import SimpleNamespace

sys.path[:0] = os.environ["DRIVER_PATH"].split(os.pathsep)

import driver  # noqa: E402
import loratwin_steplog  # noqa: E402
from vllm.v1.engine.core import EngineCore  # noqa: E402
from vllm.v1.request import RequestStatus  # noqa: E402

GRAPH_TOKENS = 512
clock = SimpleNamespace(now_s=1.0, monotonic=lambda: clock.now_s)


class Gpu:
    """The host prepares a step and launches it. The GPU runs it once the one before has ended."""

    def __init__(self, setup, scheduler):
        self.costs, self.scheduler = SimpleNamespace(**setup["costs"]), scheduler
        self.slots, self.ranks, self.cpu_slots = setup["slots"], setup["ranks"], setup["cpu_slots"]
        self.on_gpu, self.on_cpu, self.free_s, self.batch = {}, {}, 0.0, None
        self.random = random.Random(0)
        self.hashes = [self.random.random() for _ in self.ranks]
        for adapter in range(len(self.ranks)):
            self.load_ms(adapter)

    def load_ms(self, adapter):
        costs, rank, load_ms = self.costs, self.ranks[adapter], 0.0
        for cache, size, miss_ms in (
            (self.on_cpu, self.cpu_slots, costs.disk_ms + costs.disk_rank_ms * rank),
            (self.on_gpu, self.slots, costs.cpu_ms + costs.cpu_rank_ms * rank),
        ):
            load_ms += cache.pop(adapter, miss_ms)
            cache[adapter] = 0.0
            if len(cache) > size:
                del cache[next(iter(cache))]
        return load_ms

    def execute_model(self, scheduled, non_block):
        output, ready_s = driver.model_output(self.scheduler, scheduled), clock.now_s
        if scheduled.total_num_scheduled_tokens:
            ready_s = self.run(scheduled.num_scheduled_tokens)

        def result():
            clock.now_s = max(clock.now_s, ready_s)
            return output

        self.future = SimpleNamespace(result=result)
        return self.future

    def sample_tokens(self, grammar, non_block):
        return self.future

    def run(self, batch):
        costs, tokens = self.costs, sum(batch.values())
        requests = [self.scheduler.requests[name] for name in batch]
        adapters = {r.lora_request.lora_int_id - 1 for r in requests if r.lora_request}
        decodes = sum(
            batch[r.request_id] == 1 and r.num_computed_tokens > r.num_prompt_tokens
            for r in requests
        )
        pairs = sum(
            sum(range(r.num_computed_tokens - batch[r.request_id], r.num_computed_tokens))
            for r in requests
            if batch[r.request_id] > 1
        )
        gpu_ms = self.random.gauss(1, costs.jitter) * (
            costs.base_ms
            + costs.decode_token_ms * decodes
            + costs.prefill_token_ms * (tokens - decodes)
            + costs.context_token_ms * sum(r.num_computed_tokens for r in requests)
            + costs.prefill_pair_ms * pairs
            + costs.lora_ms * (self.slots > 0)
            + costs.slot_ms * self.slots
            + costs.adapter_ms * len(adapters)
        )
        loads_ms = sum(map(self.load_ms, sorted(adapters, key=self.hashes.__getitem__)))
        clock.now_s += (costs.prepare_ms + loads_ms) / 1e3
        if batch != self.batch:  # sorting a new batch's tokens by adapter waits for the GPU
            clock.now_s = max(clock.now_s, self.free_s)
        self.batch, start_s = batch, max(clock.now_s, self.free_s)
        clock.now_s += (costs.eager_launch_ms if tokens > GRAPH_TOKENS else costs.launch_ms) / 1e3
        self.free_s = max(start_s + gpu_ms / 1e3, clock.now_s)
        return self.free_s


class Engine(EngineCore):
    """Stepping is vLLM's own. What is replaced here would start workers or keep statistics."""

    batch_queue_size = 2
    is_mm_encoder_only = is_pooling_model = False

    def __init__(self, setup, model):
        self.scheduler = driver.new_scheduler(setup | {"slots": setup["slots"] or 1}, model)
        self.model_executor = Gpu(setup, self.scheduler)
        self.batch_queue, self.numbers = deque(maxlen=2), count()

    def _skip(self, *_):
        return nullcontext()

    log_error_detail = capture_iteration_details = _process_aborts_queue = _skip
    _attach_iteration_details = _attach_weight_version = _skip

    def serve(self, calls, open_requests, duration_s):
        """An open loop, or a closed one that goes round `calls` if it has a duration."""
        began_s, times, open_times = clock.now_s, [], {}
        unsent = cycle(calls) if open_requests and duration_s else iter(calls)
        call, end_s = next(unsent, None), began_s + (duration_s or 1e9)
        while clock.now_s < end_s and (call or open_times):
            while (
                call
                and began_s + call[0] <= clock.now_s
                and len(open_times) < (open_requests or 1e9)
            ):
                number = next(self.numbers)
                self.scheduler.add_request(driver.new_request({}, number, *call[1:]))
                times.append([clock.now_s - began_s if open_requests else call[0]])
                open_times[str(number)], call = times[-1], next(unsent, None)
            if not (self.scheduler.has_requests() or self.batch_queue):
                clock.now_s = began_s + call[0]
                continue
            outputs, _ = self.step_with_batch_queue()
            for output in (one for each in (outputs or {}).values() for one in each.outputs):
                if len(seen := open_times.get(output.request_id, ())) == 1:
                    seen.append(clock.now_s - began_s)
                if seen and output.finished:
                    open_times.pop(output.request_id).append(clock.now_s - began_s)
        self.scheduler.finish_requests(list(open_times), RequestStatus.FINISHED_ABORTED)
        return {"began_s": began_s, "times": times}


def with_graphs(description):
    return description | {"engine": description["engine"] | {"graph_tokens": GRAPH_TOKENS}}


def main(setup_path):
    setup = json.loads(Path(setup_path).read_text())
    driver.MAX_MODEL_LEN = driver.MODEL["max_position_embeddings"] = setup["max_model_len"]
    loratwin_steplog.time = clock
    describe = loratwin_steplog._description  # a CPU's config has no CUDA graphs
    loratwin_steplog._description = lambda *configs: with_graphs(describe(*configs))
    driver.config.SchedulerConfig.get_scheduler_cls = lambda _: loratwin_steplog.StepLog
    with tempfile.TemporaryDirectory() as folder, Path(setup["answers"]).open("w", 1) as answers:
        engine = Engine(setup, driver.model_config(folder))
        print("{}", file=answers)
        for line in sys.stdin:
            print(json.dumps(engine.serve(*json.loads(line))), file=answers)


main(*sys.argv[1:])
