"""Seeded workloads, and the steps that the twin and vLLM's own scheduler take through them.

A step is `[[[request, tokens], ...], [preempted request, ...], free blocks]`, and with prefix
caching ends in `[[request, hit tokens], ...]`.
Run as a module, this records the traces again (`make vllm-traces`).
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from loratwin.core.storage.files import write_text
from loratwin.core.twin import ServerConfig
from loratwin.measure.environments import ensure_environment
from loratwin.measure.environments.commands import run, scheduler_python
from support.random_cases import random_chains
from support.toy import grouped_profile, replay, toy_profile
from support.tracing import traced_steps

FOLDER = Path(__file__).parents[1] / "vllm"
MODES = {
    "0.8.5-sync": ("0.8.5", False),
    "0.32.0-sync": ("0.32.0", False),
    "0.32.0-async": ("0.32.0", True),
    "0.35.0-sync": ("0.35.0", False),
    "0.35.0-async": ("0.35.0", True),
    "0.36.0-sync": ("0.36.0", False),
    "0.36.0-async": ("0.36.0", True),
}
SEEDS = range(200)
LIMITS = ("slots", "blocks", "max_batched_tokens", "max_sequences")
_ADAPTERS = 12
ENGINE_KEYS = ("vllm_version", "async_scheduling", "block_tokens", *LIMITS[2:])


def seeded_case(mode, seed):
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    count, block_tokens, budget = pick(5, 12, 30), pick(1, 4, 16, 16, 64, 128), pick(8, 32, 256)
    columns = (
        # Quarter seconds are exact in binary, and some fall on the very end of a step.
        np.sort(generator.integers(0, pick(1, 40, 400), count)) / 4,
        generator.integers(pick(-1, 0), pick(2, 5, _ADAPTERS), count),
        generator.integers(1, pick(4, 30, 150), count),
        generator.integers(1, pick(3, 12, 40), count),
    )
    longest_blocks = -(-int(max(columns[2] + columns[3])) // block_tokens)
    return {
        "vllm_version": MODES[mode][0],
        "async_scheduling": MODES[mode][1],
        "block_tokens": block_tokens,
        "blocks": longest_blocks * pick(1, 1, 2, 3, 20) + pick(1, 2),
        "max_batched_tokens": budget,
        "max_sequences": min(budget, pick(2, 5, 64, 64)),  # vLLM refuses more than the budget
        "slots": pick(1, 2, 4),
        "requests": [list(row) for row in zip(*(c.tolist() for c in columns), strict=True)],
    }


def seeded_caching_case(mode, seed):
    """Few adapters and long shared beginnings, in a cache that holds from one request to all."""
    generator = np.random.default_rng([seed, 1])

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    case, count, block_tokens = seeded_case(mode, seed), pick(12, 30, 50), pick(1, 4, 4, 16, 64)
    unit, adapters = max(4, block_tokens // 2), pick(1, 2, 4)
    prompt_tokens = generator.integers(1, 16 * unit, count)
    if pick(False, True):  # whole blocks, so that the last-token rule bites
        prompt_tokens += -prompt_tokens % block_tokens
    columns = (
        np.sort(generator.integers(0, pick(1, 100, 600), count)) / 4,
        generator.integers(pick(-1, 0), adapters, count),
        prompt_tokens,
        generator.integers(1, pick(3, 12, 40), count),
    )
    longest_blocks = -(-int(max(columns[2] + columns[3])) // block_tokens)
    return case | {
        "block_tokens": block_tokens,
        "blocks": longest_blocks * pick(1, 2, 2, 3, 5, 30) + pick(1, 2),
        "requests": [list(row) for row in zip(*(c.tolist() for c in columns), strict=True)],
        "block_hashes": random_chains(generator, count),
        "hash_tokens": pick(unit, 2 * unit, 2 * unit + 1, 4 * unit),
    }


def seeded_window_case(mode, seed):
    """With window groups, whose blocks may be of another size. Odd seeds cache prefixes."""
    generator = np.random.default_rng([seed, 2])
    window_tokens, count, fulls, stretch = (
        int(generator.choice(each)) for each in ((5, 16, 33, 64), (1, 3), (0, 1, 1, 2), (1, 1, 2))
    )
    groups = [["full", fulls, 0, stretch], ["window", count if fulls else 1, window_tokens, 1]]
    return _with_groups(mode, seed, groups[not fulls :], generator)


def seeded_hybrid_case(mode, seed):
    """With groups of recurrent state, and blocks of any size. Odd seeds cache prefixes."""
    generator = np.random.default_rng([seed, 3])
    groups = [["state", int(generator.choice([1, 3])), 0, 1], ["full", 1, 0, 1]]
    return _with_groups(mode, seed, groups, generator)


def seeded_priority_case(mode, seed):
    """Any of the others, on a server that schedules by priority."""
    kinds = (seeded_case, seeded_caching_case, seeded_case, seeded_caching_case)
    make_case = (*kinds, seeded_window_case, seeded_hybrid_case)[seed // 2 % 6]
    priorities = np.random.default_rng([seed, 4]).integers(-1, 2, _ADAPTERS).tolist()
    return make_case(mode, seed) | {"priorities": priorities}


def _with_groups(mode, seed, groups, generator):
    case = (seeded_caching_case if seed % 2 else seeded_case)(mode, seed) | {"groups": groups}
    case["block_tokens"] += int(generator.choice([0, 2]))
    longest = max(sum(request[2:]) for request in case["requests"])
    blocks = _profile(case).most_blocks(longest, states=4 if seed % 2 else 1)
    return case | {"blocks": blocks * int(generator.choice([1, 1, 2, 3, 5, 20])) + 1}


def cases_of(version):
    """vLLM 0.8 keeps every layer's every block, and has no priorities."""
    dense = (seeded_case, seeded_caching_case)
    others = (seeded_window_case, seeded_hybrid_case, seeded_priority_case)
    return dense if version == "0.8.5" else (*dense, *others)


def _profile(case, **behaviour):
    engine = {key: case[key] for key in ENGINE_KEYS} | behaviour
    if "groups" not in case:
        return toy_profile(case["blocks"], **engine)
    return grouped_profile(case["blocks"], case["groups"], **engine)


def vllm_steps(cases):
    """For cases of one version."""
    python = scheduler_python(ensure_environment(f"scheduler-{cases[0]['vllm_version']}"))
    with tempfile.TemporaryDirectory() as folder:
        given, taken = Path(folder, "cases.json"), Path(folder, "steps.json")
        given.write_text(json.dumps(cases))
        variables = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CACHE_ROOT": folder}
        run([*python, FOLDER / "driver.py", given, taken], variables)
        return json.loads(taken.read_text())


def twin_steps(case, **behaviour):
    """The twin is told only the version, unless `behaviour` overrides what follows from it."""
    profile = _profile(case, **behaviour)
    prefixes = {key: case[key] for key in ("block_hashes", "hash_tokens") if key in case}
    priorities = case.get("priorities")
    traffic = replay(*case["requests"], ranks=(8,) * _ADAPTERS, priorities=priorities, **prefixes)
    server = ServerConfig(
        case["slots"], prefix_caching=bool(prefixes), by_priority=bool(priorities)
    )
    before, leaves_at, steps = {}, {}, []
    for step, (traced, now) in enumerate(traced_steps(profile, traffic, server)):
        tokens, hits = (sorted(map(list, by.items())) for by in (traced.tokens, traced.hit_tokens))
        preempted = [n for n in sorted(before) if n not in now and leaves_at.get(n) != step]
        assert len(preempted) == traced.preemptions
        steps.append([tokens, preempted, traced.free_blocks, *[hits] * bool(prefixes)])
        for number, _ in tokens:
            if now[number] == sum(case["requests"][number][2:]) - 1:
                leaves_at[number] = step + 1 + case["async_scheduling"]
        before = now
    return steps


def binds(case, limit):
    """Whether lifting this limit alone changes what some step holds."""
    lifted = twin_steps(case | {limit: _ADAPTERS if limit == "slots" else 4096})
    return [step[0] for step in lifted] != [step[0] for step in twin_steps(case)]


def loses_hits_to_eviction(case):
    """Whether requests hit fewer tokens on first admission than they would in a huge cache."""

    def first_hits(steps):
        seen, tokens = set(), 0
        for scheduled, _, _, hits in steps:
            tokens += sum(count for number, count in hits if number not in seen)
            seen |= {number for number, _ in scheduled}
        return tokens

    return first_hits(twin_steps(case)) < first_hits(twin_steps(case | {"blocks": 4096}))


def hits_after_preemption(steps):
    preempted = set()
    for _, numbers, _, hits in steps:
        if any(number in preempted for number, _ in hits):
            return True
        preempted |= set(numbers)
    return False


def trace_path(mode):
    return FOLDER / "traces" / f"{mode}.jsonl"


def _telling_cases(mode):
    """The shortest case that shows each limit, a preemption, and each difference of versions."""
    steps = {seed: twin_steps(seeded_case(mode, seed)) for seed in SEEDS}
    seeds = sorted(SEEDS, key=lambda seed: len(steps[seed]))
    cases = [seeded_case(mode, seed) for seed in seeds]

    def depends_on(key):
        return lambda case: twin_steps(case, **{key: True}) != twin_steps(case, **{key: False})

    shows = [lambda case, limit=limit: binds(case, limit) for limit in LIMITS]
    shows.append(lambda case: sum(len(step[1]) for step in twin_steps(case)) >= 3)
    shows += map(depends_on, ("reserve_whole_sequence", "finishing_holds_slot"))
    chosen = [next(filter(is_shown, cases), None) for is_shown in shows]
    return [case for case in cases if case in chosen]


def _telling_caching_cases(mode, make_case):
    """The three shortest in which hits are lost to eviction, and a preempted request hits."""
    cases = [case for seed in SEEDS if "block_hashes" in (case := make_case(mode, seed))]
    telling = [
        c for c in cases if hits_after_preemption(twin_steps(c)) and loses_hits_to_eviction(c)
    ]
    return sorted(telling, key=lambda case: len(twin_steps(case)))[:3]


def record_traces():
    for mode in MODES:
        cases = _telling_cases(mode)
        for make_case in cases_of(MODES[mode][0])[1:]:
            cases += _telling_caching_cases(mode, make_case)
        rows = [{"case": c, "steps": s} for c, s in zip(cases, vllm_steps(cases), strict=True)]
        lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
        write_text(trace_path(mode), "".join(lines))


if __name__ == "__main__":
    record_traces()
