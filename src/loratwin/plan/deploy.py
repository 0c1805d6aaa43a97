"""A plan as `vllm serve` lines and a routing table."""

import json
import re
import shlex

from loratwin.csvfile import csv_text
from loratwin.plan.stored import GpuPlan, Plan
from loratwin.plan.wording import target_text, unit, verdict
from loratwin.profile import Profile
from loratwin.search.cautions import estimate_warnings

FIRST_PORT = 8000
# Where an adapter is taken to be when --adapters did not say.
ASSUMED_FOLDER = "adapters"
# Profiling passes these so that it needs no weights or tokenizer. Each has this many values.
_PROFILING_ONLY = {"--skip-tokenizer-init": 0, "--load-format": 1, "--max-model-len": 1}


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
    own_gpus = f"{plan.gpus_per_server} GPUs" if plan.gpus_per_server > 1 else "a GPU"
    lines = [
        f"# {verdict(plan)} Simulated on the profile {plan.profile!r}.",
        f"# The target: {target_text(plan.target)}.",
        f"# Run each line on {own_gpus} of its own. routing.csv says where to send each adapter.",
        *(
            f"# {' '.join(text.split())}"
            for text in estimate_warnings(profile, bool(plan.adapters))
        ),
    ]
    if any(adapter.path is None for adapter in plan.adapters):
        lines.append(f"# Adapters whose place is not known are taken to be in {ASSUMED_FOLDER}/.")
    for number in range(len(plan.gpus)):
        lines += ["", f"# {unit(plan)} {number}", shlex.join(serve_words(plan, profile, number))]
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
