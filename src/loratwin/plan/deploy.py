"""A plan as `vllm serve` lines and a routing table."""

import json
import re
import shlex

from loratwin.csvfile import csv_text
from loratwin.errors import InputError, require_whole
from loratwin.plan.stored import GpuPlan, Plan
from loratwin.plan.wording import target_text, verdict
from loratwin.profile import Profile
from loratwin.workload.requests import MAX_TOKENS

FIRST_PORT = 8000
# Where an adapter is taken to be when --adapters did not say.
ASSUMED_FOLDER = "adapters"
# Profiling passes these so that it needs no weights or tokenizer. Each has this many values.
_PROFILING_ONLY = {"--skip-tokenizer-init": 0, "--load-format": 1, "--max-model-len": 1}


def as_served(profile: Profile, model: str | None, max_model_len: int | None) -> Profile:
    """Profiling needs only a model's shape and a short context. Serving may need others."""
    if model is not None:
        if not model.strip() or model.startswith("-"):
            raise InputError(
                f"--model is {model!r}. Give what `vllm serve` takes: an id or a path."
            )
        profile = profile.with_changes(model={"name": model})
    if max_model_len is None:
        return profile
    require_whole("--max-model-len", max_model_len, 2, MAX_TOKENS)
    server_args = (*profile.server_args, "--max-model-len", str(max_model_len))
    profile = profile.with_changes(engine={"max_model_len": max_model_len})
    return profile.model_copy(update={"server_args": server_args})


def serve_words(plan: Plan, profile: Profile, number: int) -> list[str]:
    gpu, engine = plan.gpus[number], profile.engine
    words = ["vllm", "serve", plan.model, "--host", "127.0.0.1", "--port", str(FIRST_PORT + number)]
    words += _measured_args(profile)
    words += ["--max-num-seqs", str(engine.max_sequences)]
    words += ["--max-num-batched-tokens", str(engine.max_batched_tokens)]
    if gpu.max_model_len:
        words += ["--max-model-len", str(gpu.max_model_len)]
    return words + _lora_words(plan, gpu)


def serve_script(plan: Plan, profile: Profile) -> str:
    lines = [
        f"# {verdict(plan)} Simulated on the profile {plan.profile!r}.",
        f"# The target: {target_text(plan.target)}.",
        "# Run each line on a GPU of its own. routing.csv says where to send each adapter.",
    ]
    if any(adapter.path is None for adapter in plan.adapters):
        lines.append(f"# Adapters whose place is not known are taken to be in {ASSUMED_FOLDER}/.")
    for number in range(len(plan.gpus)):
        lines += ["", f"# GPU {number}", shlex.join(serve_words(plan, profile, number))]
    return "\n".join([*lines, ""])


def routing_csv(plan: Plan) -> str:
    """The base model's rows have an empty adapter."""
    rows = [
        {"adapter": name, "gpu": number, "port": FIRST_PORT + number, "weight": weight}
        for number, gpu in enumerate(plan.gpus)
        for name, weight in (
            *zip(gpu.adapters, gpu.weights, strict=True),
            ("", gpu.base_model_weight),
        )
        if weight
    ]
    rows.sort(key=lambda row: str(row["adapter"]))
    return csv_text(rows, ["adapter", "gpu", "port", "weight"])


def _measured_args(profile: Profile) -> list[str]:
    words, skip = [], 0
    for word in profile.server_args:
        if word in _PROFILING_ONLY:
            skip = _PROFILING_ONLY[word] + 1
        if not skip:
            words.append(word)
        skip = max(0, skip - 1)
    return words


def _lora_words(plan: Plan, gpu: GpuPlan) -> list[str]:
    if not gpu.adapters:
        return []
    paths = {adapter.name: adapter.path for adapter in plan.adapters}
    return [
        *("--enable-lora", "--max-loras", str(gpu.max_loras)),
        *("--max-cpu-loras", str(gpu.max_cpu_loras), "--max-lora-rank", str(gpu.max_lora_rank)),
        "--lora-modules",
        *(_module(name, paths[name] or f"{ASSUMED_FOLDER}/{name}") for name in gpu.adapters),
    ]


def _module(name: str, path: str) -> str:
    """vLLM splits `name=path` at "=", and reads JSON for anything that it cannot split."""
    if re.search(r"[=,]", name + path) or name.startswith(("-", "@", "{")):
        return json.dumps({"name": name, "path": path}, ensure_ascii=False)
    return f"{name}={path}"
