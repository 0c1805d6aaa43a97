"""Cases drawn at random. Each follows from the seed and its number alone."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from loratwin.core.errors import InputError
from loratwin.core.estimate import estimate_profile
from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.estimate.gpus import known_gpus
from loratwin.core.profile import Profile
from loratwin.core.search import ServedShare, Slo
from loratwin.core.search.steady_state import Case
from loratwin.core.workload import Lengths, Scenario
from loratwin.paper.general.formula import Formula, slot_ladder

# Test cases have one of these GPUs and one of these models, and training cases have neither.
# They include the measured testbeds' GPU and models, and whatever is nearly the same.
TEST_GPUS = ("h100-sxm", "h100-pcie", "h100-nvl", "h200-sxm", "h20-3e", "l4", "a10", "a10g")
TEST_MODELS = (
    *("llama-3.2-1b", "llama-3.2-3b", "llama-3.1-8b", "llama-3.1-70b", "llama-3.3-70b"),
    *("qwen2.5-7b", "mistral-7b", "mixtral-8x7b"),
)
# Every fourth case is a test case, up to this many.
_TEST_EVERY, MOST_TEST_CASES = 4, 2000
_RATES_PER_SCENARIO = 6
PAPERS_RUN_S, _RUN_REQUESTS = 3600.0, 12_000
_FIRST_BATCH = 30  # only where the search for a case's rates starts


class Drawn(NamedTuple):
    gpu_type: str
    model: str
    case: Case


def is_test(number: Any) -> Any:
    """For one case's number, or a column of them."""
    return (number % _TEST_EVERY == 0) & (number < _TEST_EVERY * MOST_TEST_CASES)


def draw_case(seed: int, number: int) -> Drawn:
    generator = np.random.default_rng([seed, number])
    gpus = [name for name in known_gpus() if (name in TEST_GPUS) == is_test(number)]
    models = [name for name in BUILT_IN if (name in TEST_MODELS) == is_test(number)]
    while True:
        gpu_type, model = str(generator.choice(gpus)), str(generator.choice(models))
        if case := _draw_on(gpu_type, model, generator):
            return Drawn(gpu_type, model, case)


def _draw_on(gpu_type: str, model: str, generator: np.random.Generator) -> Case | None:
    """None if the server would not start with two slots, or the formula finds no room for any."""

    def between(low: float, high: float) -> float:
        return math.exp(generator.uniform(math.log(low), math.log(high)))

    def sometimes(value: float, otherwise: float) -> float:
        return value if generator.random() < 0.5 else otherwise

    prefix_tokens = int(sometimes(between(128, 2048), 0))
    lengths = scaled_lengths(between(0.4, 6), between(0.3, 2.5), prefix_tokens)
    gpus = int(generator.choice([1, 1, 1, 2, 4, 8]))
    version = "0.8.5" if generator.random() < 0.2 else None
    profile = profile_for(gpu_type, model, lengths, tensor_parallel=gpus, vllm_version=version)
    if profile is None:
        return None
    weights = np.geomspace(between(1, 300), 1, _RATES_PER_SCENARIO)
    rank = int(generator.choice([8, 16, 32, 64]))
    scenario = Scenario(tuple(weights / weights.mean()), (rank,), prefix_tokens)
    case = Case(
        profile, scenario, lengths, ServedShare(), PAPERS_RUN_S, sometimes(between(1, 4), 1)
    )
    if case.most_slots < 2:
        return None
    if generator.random() < 0.5:
        ttft_ms = between(4, 60) * case.longest_prefill_ms
        tpot_ms = between(2, 10) * case.fastest_step_ms
        case = replace(case, criterion=Slo(ttft_ms, tpot_ms, headroom=0))

    # Rates at which the formula's best cell has about this many adapters.
    adapters = between(12, 600)
    stay_s = lengths.output_tokens.mean() * case.fastest_step_ms / 1e3
    case = case.with_rates(_FIRST_BATCH / stay_s / adapters)
    case = case.with_rates(max(_rough_best_adapters(case), 0.5) / adapters)
    most = _rough_best_adapters(case)
    return with_run_length(case, most) if 4 <= most <= 1000 else None


def with_run_length(case: Case, adapters: int | None = None, times: float = 1) -> Case:
    """The paper's hour, or less if `adapters`, by default the formula's best, get many requests."""
    rate_per_s = max(adapters or _rough_best_adapters(case), 1) * fmean(case.scenario.rates_per_s)
    return replace(case, duration_s=times * min(PAPERS_RUN_S, _RUN_REQUESTS / rate_per_s))


def _rough_best_adapters(case: Case) -> int:
    return int(Formula(case, slot_ladder(case)[::-3]).adapters.max())


def scaled_lengths(prompt_times: float, output_times: float, prefix_tokens: int) -> Lengths:
    """ShareGPT's, stretched, with a system prompt before each prompt."""
    usual = Lengths.sharegpt()
    prompt_tokens = prefix_tokens + np.ceil(prompt_times * usual.prompt_tokens)
    return Lengths(prompt_tokens, np.ceil(output_times * usual.output_tokens))


def profile_for(gpu_type: str, model: str, lengths: Lengths, **options: Any) -> Profile | None:
    """With `--max-model-len` just over the longest request. None if vLLM would not start."""
    max_model_len = 1 << lengths.longest_request_tokens.bit_length()
    try:
        return estimate_profile(gpu_type, model, max_model_len=max_model_len, **options)
    except InputError:
        return None
