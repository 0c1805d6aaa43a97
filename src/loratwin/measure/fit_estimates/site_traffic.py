"""The requests of each public run, rebuilt from what its source says of them."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.core.workload import BASE_MODEL, Lengths, Replay, Requests, ShareGptShape
from loratwin.core.workload.prefixes import STRAND
from loratwin.core.workload.requests import Prefixes

# A closed loop's clients each send this many requests, where the source does not say.
_REQUESTS_PER_CLIENT = 10
# Steady runs are cut to this many requests, and those of one client to fewer.
_MOST_STEADY_REQUESTS, _MOST_LONE_REQUESTS = 1500, 20
# What warms a cache comes this long before the run, and has drained by then.
_WARM_UP_LEAD_S = 1000


def described(row: Any) -> tuple[Replay, int]:
    """From the columns of its row alone. Also the number of requests that only warm up."""
    generator, count = np.random.default_rng(0), _count(row)
    prompts, outputs = _lengths(row, count, generator)
    turn, adapters = np.arange(count), int(row.lora_adapters or 0)
    adapter = turn % adapters if adapters else np.full(count, BASE_MODEL)
    if row.lora_popularity == "75% to one":
        adapter = np.where(turn % 4, 0, 1 + turn // 4 % (adapters - 1))
    arrival_s = turn / row.load if row.load_kind == "rate" else np.zeros(count)
    if row.arrivals in ("poisson", "stretched"):
        arrival_s = generator.exponential(1 / row.load, count).cumsum()
    if row.arrivals == "stretched":  # `vllm bench serve` makes its gaps add up to the mean rate
        arrival_s *= count / row.load / arrival_s[-1]
    prefix_id, shared_tokens, cached = turn, prompts, int(row.cached_requests or 0)
    if row.distinct_prompts and row.source == "blis-training":  # it repeats its prompts
        prefix_id = generator.integers(int(row.distinct_prompts), size=count)
    elif (
        row.warmup_requests and row.shared_prefix_tokens is not None
    ):  # they leave the one shared prefix in the cache
        prefix_id, cached = 0 * turn, 1
        shared_tokens = np.full(count, int(row.shared_prefix_tokens))
    rows, is_warm_up = np.append(turn[:cached], turn), np.arange(cached + count) < cached
    replay = Replay(
        np.where(is_warm_up, 0, arrival_s[rows] + _WARM_UP_LEAD_S * bool(cached)),
        adapter[rows],
        prompts[rows],
        np.where(is_warm_up, 1, outputs[rows]),
        [int(row.max_lora_rank or 1)] * adapters,
        prefix_id=prefix_id[rows],
        prefix_tokens=shared_tokens[rows],
        concurrency=int(row.load) if row.load_kind == "concurrency" else None,
    )
    return replay, cached + int((row.warmup_s or 0) * row.load)


def _count(row: Any) -> int:
    if row.warmup_s:
        return int(row.load * (row.warmup_s + row.duration_s))
    if row.source == "accelmark" and row.load_kind == "concurrency":
        return _MOST_LONE_REQUESTS * int(row.load)
    count = int(row.requests or _REQUESTS_PER_CLIENT * row.load)
    is_steady = row.load_kind == "rate" and (row.mean_ttft_ms or 0) < 10_000
    return min(count, _MOST_STEADY_REQUESTS) if is_steady else count


def _lengths(row: Any, count: int, generator: np.random.Generator) -> tuple[NDArray, NDArray]:
    prompt = row.mean_prompt_tokens or row.proxy_prompt_tokens
    output = row.mean_output_tokens or row.proxy_output_tokens
    if found := re.match(r"uniform 0.8x to 1x of (\d+) and of (\d+)", str(row.length_spread)):
        prompts, outputs = (
            generator.integers(int(0.8 * int(most)), int(most) + 1, count)
            for most in found.groups()
        )
        return prompts, outputs
    if row.length_spread == "ShareGPT":
        pool = Lengths.sharegpt(ShareGptShape(mean_prompt_tokens=prompt, mean_output_tokens=output))
        chosen = generator.choice(len(pool.prompt_tokens), count, count > len(pool.prompt_tokens))
        return pool.prompt_tokens[chosen], pool.output_tokens[chosen]
    # These sources' answers are uneven, which keeps their clients from moving in step.
    is_uneven = row.source in ("accelmark", "mlenergy", "a100-eagle3")
    spread = np.linspace(0.5, 1.5, count) if is_uneven else np.ones(count)
    return np.full(count, round(prompt)), np.round(output * spread)[generator.permutation(count)]


def seeded(row: Any, seed: int, count: int) -> Replay:
    """The very requests of the RTX 4090's study, by drawing them as it did."""
    generator, adapters = np.random.default_rng(seed), int(row.lora_adapters)
    arrival_s = generator.exponential(1 / row.load, count).cumsum()
    adapter = np.full(count, BASE_MODEL)
    if adapters:
        adapter = generator.choice(adapters, count, p=np.full(adapters, 1 / adapters))
    prompts, outputs = (
        np.full(count, int(mean)) for mean in (row.mean_prompt_tokens, row.mean_output_tokens)
    )
    return Replay(arrival_s, adapter, prompts, outputs, [int(row.max_lora_rank or 8)] * adapters)


def logged(requests: pd.DataFrame) -> Replay:
    """LLMServingSim's. A request that shares a prefix names an earlier one that has it."""
    first_sharer: dict[int, int] = {}
    shared_tokens = requests.shared_prefix_tokens.to_numpy(copy=True)
    for place, other in enumerate(requests.shared_with_index):
        first_sharer[place] = place if pd.isna(other) else first_sharer[int(other)]
        first = first_sharer[place]
        shared_tokens[first] = max(shared_tokens[first], shared_tokens[place])
    return Replay(
        requests.queued_s.cummax(),
        np.full(len(requests), BASE_MODEL),
        requests.prompt_tokens,
        requests.output_tokens,
        [],
        prefix_id=list(first_sharer.values()),
        prefix_tokens=np.minimum(shared_tokens, requests.prompt_tokens),
    )


def chatted(row: Any, turns: pd.DataFrame) -> Replay:
    """Each prompt repeats its chat so far, which begins with one of a few system prompts."""
    columns = (turns[name].to_numpy() for name in ("adapter", "prompt_tokens", "output_tokens"))
    requests = Requests(turns.due_s.to_numpy(), *columns)
    of_chat = turns.groupby("chat").system_prompt.first().to_numpy()
    prefixes = _in_groups(of_chat, int(row.shared_prefix_tokens), turns.chat, turns.prompt_tokens)
    ranks = [int(row.max_lora_rank)] * int(row.lora_adapters)
    return Replay.of(requests.with_prefixes(prefixes), ranks)


def staged(row: Any) -> tuple[Replay, int]:
    """One stage of llm-d's runs, after the stage that warms the caches, and that one's requests.

    Its prompts come round in turn, and each begins with its group's system prompt.
    """
    generator, arrivals_s = np.random.default_rng(0), list[NDArray]()
    first, *stages = ((int(r), int(s)) for r, s in re.findall(r"(\d+)x(\d+)s", row.stages))
    for rate_per_s, length_s in (first, (row.rate, dict(stages)[row.rate])):
        shares = np.linspace(0, 1, rate_per_s * length_s, endpoint=False)
        if row.arrivals == "poisson":
            shares = np.sort(generator.random(len(shares)))
        arrivals_s.append(_WARM_UP_LEAD_S * len(arrivals_s) + length_s * shares)
    arrival_s, prompts = np.concatenate(arrivals_s), row.num_groups * row.num_prompts_per_group
    prompt = np.resize(generator.permutation(prompts), len(arrival_s))
    sizes = (BASE_MODEL, row.system_prompt_len + row.question_len, row.output_len)
    requests = Requests(arrival_s, *(np.full(len(prompt), size) for size in sizes))
    groups = np.arange(prompts) % row.num_groups
    prefixes = _in_groups(groups, row.system_prompt_len, prompt, requests.prompt_tokens)
    return Replay.of(requests.with_prefixes(prefixes), []), len(arrivals_s[0])


def _in_groups(groups: NDArray, group_tokens: int, text: Any, shared_tokens: Any) -> Prefixes:
    """Requests of one `text` share all they can. Texts of one group share its `group_tokens`."""
    first_text = groups.max() + 2
    strands = np.zeros(first_text + len(groups), STRAND)
    strands["parent"][first_text:], strands["start_tokens"][first_text:] = 1 + groups, group_tokens
    return Prefixes(np.array(first_text + text, "i4"), np.array(shared_tokens, "i4"), strands)


def skewed(
    rate_per_s: float, zipf: float, output_tokens: float, count: int, ranks: list[int], seed: int
) -> Replay:
    """The fleet's: Poisson arrivals, normal prompts of about 256 tokens, exponential outputs."""
    generator, shares = np.random.default_rng(seed), np.arange(1.0, len(ranks) + 1) ** -zipf
    return Replay(
        generator.exponential(1 / rate_per_s, count).cumsum(),
        generator.choice(len(ranks), count, p=shares / shares.sum()),
        generator.normal(256, 64, count).round().clip(1),
        np.ceil(generator.exponential(output_tokens, count)),
        ranks,
    )
