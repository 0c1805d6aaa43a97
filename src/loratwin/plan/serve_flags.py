"""The `vllm serve` line of each server of a plan."""

import json
import re
from collections.abc import Mapping

from loratwin.core.profile import Profile
from loratwin.core.profile.engine import flags_of, with_prefix_flag
from loratwin.core.profile.versions import has_async_by_default
from loratwin.plan.stored import GpuPlan, Plan

FIRST_PORT = 8000
# Where an adapter is taken to be when --adapters did not say.
ASSUMED_FOLDER = "adapters"
# Profiling passes these so that it needs no weights or tokenizer. Each has this many values.
_PROFILING_ONLY = {"--skip-tokenizer-init": 0, "--load-format": 1, "--max-model-len": 1}


def adapter_paths(plan: Plan) -> dict[str, str]:
    return {each.name: each.path or f"{ASSUMED_FOLDER}/{each.name}" for each in plan.adapters}


def serve_words(plan: Plan, profile: Profile, number: int) -> list[str]:
    paths = adapter_paths(plan)
    address = ["--host", "127.0.0.1", "--port", str(FIRST_PORT + number)]
    flags = server_flags(plan.gpus[number], profile, paths, is_pinned=plan.format_version > 1)
    return ["vllm", "serve", plan.model, *address, *flags]


def server_flags(
    gpu: GpuPlan, profile: Profile, paths: Mapping[str, str], is_pinned: bool = True
) -> list[str]:
    """Pinned flags state what was simulated, also where it is vLLM's default."""
    words, engine = _measured_args(profile), profile.engine
    if is_pinned:
        words = [*with_prefix_flag(words, engine.prefix_caching), *_async_flag(profile)]
    words += ["--max-num-seqs", str(engine.max_sequences)]
    words += ["--max-num-batched-tokens", str(engine.max_batched_tokens)]
    if gpu.max_model_len:
        words += ["--max-model-len", str(gpu.max_model_len)]
    if gpu.by_priority:
        words += ["--scheduling-policy", "priority"]
    if not gpu.adapters:
        return words
    return [
        *words,
        *("--enable-lora", "--max-loras", str(gpu.max_loras)),
        *("--max-cpu-loras", str(gpu.max_cpu_loras), "--max-lora-rank", str(gpu.max_lora_rank)),
        *("--lora-modules", *(_module(name, paths[name]) for name in gpu.adapters)),
    ]


def _measured_args(profile: Profile) -> list[str]:
    words, skip = [], 0
    for word in profile.server_args:
        if word in _PROFILING_ONLY:
            skip = _PROFILING_ONLY[word] + 1
        if not skip:
            words.append(word)
        skip = max(0, skip - 1)
    return words


def _async_flag(profile: Profile) -> list[str]:
    """A vLLM in which it is off by default has no flag to turn it off."""
    engine = profile.engine
    flag = "--async-scheduling" if engine.async_scheduling else "--no-async-scheduling"
    is_known = engine.async_scheduling or has_async_by_default(engine.vllm_version)
    return [flag] if is_known and flag not in flags_of(profile.server_args) else []


def _module(name: str, path: str) -> str:
    """vLLM splits `name=path` at "=", and reads JSON for anything that it cannot split."""
    if re.search(r"[=,]", name + path) or name.startswith(("-", "@", "{")):
        return json.dumps({"name": name, "path": path}, ensure_ascii=False)
    return f"{name}={path}"
