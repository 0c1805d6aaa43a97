"""Steps vLLM's own scheduler with made-up model outputs: `driver.py CASES.json STEPS.json`.

It runs in a vLLM environment, so it imports nothing of loratwin.
"""

import json
import sys
import tempfile
from collections import deque
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm import config
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

IS_0_8 = version("vllm").startswith("0.8.")
MAX_MODEL_LEN = 4096
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": MAX_MODEL_LEN,
}


def model_config(folder):
    if IS_0_8:
        return SimpleNamespace(is_multimodal_model=False)
    from vllm.model_executor.models import registry

    # vLLM would inspect the model's class in a new process, which imports everything again.
    registry._run_in_subprocess = lambda inspect: inspect()
    Path(folder, "config.json").write_text(json.dumps(MODEL))
    return config.ModelConfig(model=folder, dtype="float16", skip_tokenizer_init=True)


def new_scheduler(case, model):
    limits = {
        "max_num_seqs": case["max_sequences"],
        "max_num_batched_tokens": case["max_batched_tokens"],
        "max_model_len": MAX_MODEL_LEN,
        "enable_chunked_prefill": True,
    }
    if "priorities" in case:
        limits["policy"] = "priority"
    if not IS_0_8:
        limits |= {"async_scheduling": case["async_scheduling"], "is_encoder_decoder": False}
    parts = {
        "model_config": model,
        "scheduler_config": config.SchedulerConfig(**limits),
        "cache_config": config.CacheConfig(
            block_size=case["block_tokens"], enable_prefix_caching="block_hashes" in case
        ),
        "lora_config": config.LoRAConfig(max_loras=case["slots"]),
    }
    parts["cache_config"].num_gpu_blocks = case["blocks"]
    if IS_0_8:
        whole = SimpleNamespace(**parts, kv_transfer_config=None, speculative_config=None)
        return Scheduler(whole, kv_cache_config(case), StructuredOutputManager(whole))
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

    whole = config.VllmConfig(**parts, device_config=config.DeviceConfig("cpu"))
    assert whole.scheduler_config.async_scheduling == case["async_scheduling"]
    if "block_hashes" in case and any(kind == "state" for kind, *_ in case.get("groups", ())):
        whole.cache_config.mamba_cache_mode = "align"  # as vLLM 0.32 sets it for a hybrid
    cache = kv_cache_config(case)
    return whole.scheduler_config.get_scheduler_cls()(
        whole, cache, StructuredOutputManager(whole), *resolve_kv_cache_block_sizes(cache, whole)
    )


def kv_cache_config(case):
    groups = [
        layer_group(case, f"{kind}{number}", kind, window_tokens, stretch * case["block_tokens"])
        for kind, count, window_tokens, stretch in case.get("groups", [("full", 1, 0, 1)])
        for number in range(count)
    ]
    whole = kv.KVCacheConfig(case["blocks"], {} if IS_0_8 else [], groups)
    if not IS_0_8:
        whole.prefix_cache_retention_interval = config.CacheConfig.prefix_cache_retention_interval
    return whole


def layer_group(case, name, kind, window_tokens, size):
    layer = {"block_size": size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    caches = "block_hashes" in case
    state = {"block_size": size if caches else MAX_MODEL_LEN, "shapes": ((1,),)}
    state["dtypes"] = (torch.float32,)
    if IS_0_8:
        return kv.KVCacheGroupSpec([name], kv.FullAttentionSpec(**layer, use_mla=False))
    if version("vllm").startswith("0.32."):
        specs = {
            "full": lambda: kv.FullAttentionSpec(**layer),
            "window": lambda: kv.SlidingWindowSpec(**layer, sliding_window=window_tokens),
            "state": lambda: kv.MambaSpec(**state, mamba_cache_mode="align" if caches else "none"),
        }
        return kv.KVCacheGroupSpec([name], specs[kind]())
    from vllm.v1.core import single_type_kv_cache_manager as managers

    spec = kv.MambaSpec(**state) if kind == "state" else kv.AttentionSpec(**layer)
    manager = {
        "full": lambda: managers.FullAttentionManager.config(),
        "window": lambda: managers.SlidingWindowManager.config(sliding_window=window_tokens),
        "state": lambda: managers.MambaManager.config(enable_prefix_caching=caches),
    }
    return kv.KVCacheGroup({name: spec}, manager[kind](), spec.block_size)


def own_token(number):
    """One that is in no other request, and in no shared beginning."""
    return 10_000 + number


def block_hasher(case):
    """vLLM 0.8 hashes in its cache manager, and later versions in the request."""
    if IS_0_8 or "block_hashes" not in case:
        return {}
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

    init_none_hash(sha256)
    return {"block_hasher": get_request_block_hasher(case["block_tokens"], sha256)}


def new_request(case, number, adapter, prompt_tokens, output_tokens):
    chain = case["block_hashes"][number] if "block_hashes" in case else []
    shared = [token for token in chain for _ in range(case["hash_tokens"])]
    unused = ["pooling_params"]
    if IS_0_8:
        unused = [f"multi_modal_{part}" for part in ("inputs", "hashes", "placeholders")]
        unused.append("eos_token_id")
    return Request(
        request_id=str(number),
        prompt_token_ids=(shared + [own_token(number)] * prompt_tokens)[:prompt_tokens],
        sampling_params=SamplingParams(max_tokens=output_tokens, ignore_eos=True),
        lora_request=LoRARequest(f"a{adapter}", adapter + 1, "unread") if adapter >= 0 else None,
        arrival_time=number,
        **({"priority": [*case["priorities"], 0][adapter]} if "priorities" in case else {}),
        **dict.fromkeys(unused),
        **block_hasher(case),
    )


def model_output(scheduler, scheduled):
    """A token for each request that has no prompt left to compute."""
    names = list(scheduled.num_scheduled_tokens)
    requests = [scheduler.requests[name] for name in names]
    fields = {
        "req_ids": names,
        "sampled_token_ids": [
            [own_token(int(r.request_id))] * (r.num_computed_tokens >= r.num_tokens)
            for r in requests
        ],
        "logprobs": None,
        "prompt_logprobs_dict": {},
    }
    if IS_0_8:
        fields["spec_token_ids"] = None
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
    return ModelRunnerOutput(**fields)


def steps_of(case, scheduler):
    """A step with tokens takes a second. Async makes up each step as the one before it starts."""
    arrivals, in_flight = deque(enumerate(case["requests"])), deque()
    start_s = end_s = 0.0
    while arrivals or scheduler.get_num_unfinished_requests():
        seen_s = start_s if case["async_scheduling"] else end_s
        while arrivals and arrivals[0][1][0] <= seen_s:
            number, (_, *request) = arrivals.popleft()
            scheduler.add_request(new_request(case, number, *request))
        if not scheduler.get_num_unfinished_requests():
            start_s = end_s = max(end_s, arrivals[0][1][0])
            continue
        were_running = list(scheduler.running)
        scheduled = scheduler.schedule()
        tokens = scheduled.num_scheduled_tokens
        admitted = [r for r in scheduler.running if r not in were_running]
        hits = {int(r.request_id): r.num_computed_tokens - tokens[r.request_id] for r in admitted}
        yield (
            sorted((int(name), count) for name, count in tokens.items()),
            sorted(int(r.request_id) for r in were_running if r.status.name == "PREEMPTED"),
            scheduler.kv_cache_manager.block_pool.get_num_free_blocks(),
            *[sorted(hit for hit in hits.items() if hit[1])] * ("block_hashes" in case),
        )
        start_s, end_s = end_s, end_s + bool(tokens)
        in_flight.append((scheduled, model_output(scheduler, scheduled)))
        if len(in_flight) > case["async_scheduling"]:
            scheduler.update_from_output(*in_flight.popleft())


def main(cases_path, steps_path):
    with tempfile.TemporaryDirectory() as folder:
        model = model_config(folder)
        cases = json.loads(Path(cases_path).read_text())
        assert all(case["vllm_version"] == version("vllm") for case in cases)
        steps = [list(steps_of(case, new_scheduler(case, model))) for case in cases]
    Path(steps_path).write_text(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
