"""Workloads that swap adapters, and the loads that the twin and vLLM's own LoRA manager count.

Run as a module, this records vLLM's counts again and prints the comparison (`make vllm-traces`).
"""

import json
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loratwin.core.storage.files import write_text
from loratwin.core.twin import ServerConfig, simulate
from loratwin.measure.environments import ensure_environment
from loratwin.measure.environments.commands import run, scheduler_python
from support.toy import replay, toy_profile
from support.vllm_cases import ENGINE_KEYS, FOLDER, MODES

RECORDED = FOLDER / "traces" / "loads.json"
HASH_SEEDS = (1, 2, 3)
TOLERANCE = 0.1


class Swapping(NamedTuple):
    slots: int
    load: float  # 1 is the rate at which as many adapters are wanted at once as there are slots
    zipf: float = 0
    mean_output_tokens: int = 12
    cpu_slots_per_slot: int = 3  # there are three adapters for each slot
    blocks_per_slot: int = 200
    base_share: float = 0


WORKLOADS = {
    f"{slots} slots, {load_name}, {spread}": Swapping(slots, load, zipf)
    for slots, (load_name, load), (spread, zipf) in product(
        (2, 4, 16, 64),
        {"light": 0.6, "full": 1, "overloaded": 2.5}.items(),
        {"even": 0, "skewed": 1.1}.items(),
    )
} | {
    "1 slot": Swapping(1, 1),
    "8 slots, long answers": Swapping(8, 2.5, mean_output_tokens=40),
    "32 slots, short answers": Swapping(32, 2.5, mean_output_tokens=3),
    "76 slots, short answers": Swapping(76, 1, zipf=1.1, mean_output_tokens=4),  # the fullest set
    "128 slots": Swapping(128, 1.5),
    "8 slots, preempting": Swapping(8, 2.5, mean_output_tokens=20, blocks_per_slot=5),
    "8 slots, with the base model": Swapping(8, 2.5, base_share=0.3),
    "4 slots, no spare CPU slot": Swapping(4, 1, zipf=1.1, cpu_slots_per_slot=1),
    "16 slots, no spare CPU slot": Swapping(16, 2.5, cpu_slots_per_slot=1),
    "16 slots, spilling to disk": Swapping(16, 2.5, cpu_slots_per_slot=2),
}


def swapping_case(mode, name):
    workload, generator = WORKLOADS[name], np.random.default_rng(0)
    slots, mean_tokens = workload.slots, workload.mean_output_tokens
    adapters, count = 3 * slots, max(300, 8 * slots)
    shares = np.arange(1.0, adapters + 1) ** -workload.zipf
    shares /= shares.sum()
    running = next(n for n in range(1, 10_000) if (1 - (1 - shares) ** n).sum() > slots - 0.01)
    is_base = generator.random(count) < workload.base_share
    columns = (
        np.cumsum(generator.exponential(mean_tokens / (workload.load * running), count)),
        np.where(is_base, -1, generator.choice(adapters, count, p=shares)),
        generator.integers(1, 30, count),
        generator.integers(1, 2 * mean_tokens, count),
    )
    return {
        "vllm_version": MODES[mode][0],
        "async_scheduling": MODES[mode][1],
        "block_tokens": 16,
        "blocks": workload.blocks_per_slot * slots,
        "max_batched_tokens": 2048,
        "max_sequences": 512,
        "adapters": adapters,
        "slots": slots,
        "cpu_slots": workload.cpu_slots_per_slot * slots,
        # The count varies most between orders with few adapters, or with a few busy ones.
        "namings": 16 if workload.zipf else max(2, 64 // max(slots, 4)),
        "requests": [list(row) for row in zip(*(c.tolist() for c in columns), strict=True)],
    }


def vllm_counts(cases, hash_seed):
    """For cases of one version: activations, evictions and disk reads, by naming and step."""
    python = scheduler_python(ensure_environment(f"scheduler-{cases[0]['vllm_version']}"))
    with tempfile.TemporaryDirectory() as folder:
        given, counted = Path(folder, "cases.json"), Path(folder, "counts.json")
        given.write_text(json.dumps(cases))
        variables = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CACHE_ROOT": folder}
        variables["PYTHONHASHSEED"] = str(hash_seed)
        run([*python, FOLDER / "load_driver.py", given, counted], variables)
        return [np.array(counts) for counts in json.loads(counted.read_text())]


def twin_outcome(case):
    profile = toy_profile(case["blocks"], **{key: case[key] for key in ENGINE_KEYS})
    traffic = replay(*case["requests"], ranks=(8,) * case["adapters"])
    return simulate(profile, traffic, ServerConfig(case["slots"], case["cpu_slots"]))


def record_counts():
    recorded = {}
    for version in dict(MODES.values()):
        keys = [(mode, name) for mode in MODES if MODES[mode][0] == version for name in WORKLOADS]
        cases = [swapping_case(*key) for key in keys]
        by_seed = [vllm_counts(cases, hash_seed) for hash_seed in HASH_SEEDS]
        for (mode, name), case, *counts in zip(keys, cases, *by_seed, strict=True):
            activations, _, disk_reads = np.concatenate(counts).sum(axis=1).T
            means = [round(activations.mean(), 1), round(disk_reads.mean(), 1)]
            recorded.setdefault(mode, {})[name] = means
            outcome = twin_outcome(case)
            print(
                f"{mode}, {name}: vLLM {means[0]} ({activations.min()} to {activations.max()}), "
                f"twin {outcome.cpu_loads} + {outcome.reloads:.1f}",
                flush=True,
            )
    lines = (f"{json.dumps(mode)}: {json.dumps(means)}" for mode, means in recorded.items())
    write_text(RECORDED, "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_counts()
