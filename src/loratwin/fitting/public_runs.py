"""Real vLLM runs that others published: their settings, their traffic, and the twin's figures.

`docs/maintaining.md` describes the folder, and credits its sources.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from loratwin.errors import InputError
from loratwin.estimate.constants import Constants
from loratwin.estimate.gpus import known_gpus
from loratwin.estimate.model_files import find_model
from loratwin.estimate.profile import profile_of
from loratwin.estimate.quantization import WEIGHT_TYPES
from loratwin.estimate.server import Options, Server
from loratwin.measure.observation import THROUGHPUT, Observation, known
from loratwin.profile import Profile
from loratwin.twin import Outcome, ServerConfig, simulate
from loratwin.workload import BASE_MODEL, Lengths, Replay, ShareGptShape

FIT, TEST = "fit", "test"
_TABLES = ("runs.csv", "reported.csv")
_REQUESTS_TABLE = "llmservingsim_requests.csv"
# A closed loop's clients each send this many requests, where the source does not say.
_REQUESTS_PER_CLIENT = 10
# Steady runs are cut to this many requests, and those of one client to fewer.
_MOST_STEADY_REQUESTS, _MOST_LONE_REQUESTS = 1500, 20
# The RTX 4090's study: its seeds, and the requests that warm up each run.
_LORA_SEEDS, _LORA_WARM_UP = (1, 2, 3), 50


class Figures(NamedTuple):
    tpot_ms: float
    ttft_ms: float
    output_tok_s: float
    p95_ttft_ms: float


@dataclass(frozen=True)
class PublicRun:
    run_id: str
    source: str
    split: str
    server: Server
    config: ServerConfig
    replays: tuple[Replay, ...]  # the figures are the medians over these
    measured: Figures
    has_medians: bool = False  # its latencies are medians, not means
    warm_up_requests: int = 0
    caveat: str = ""  # why it says less about the estimate than the others do

    def estimate(self, constants: Constants) -> Profile:
        return self._with_room(profile_of(self.server, constants))

    def observation(self) -> Observation:
        middle, (traffic, *_) = "p50" if self.has_medians else "mean", self.replays
        names = (f"{middle}_tpot_ms", f"{middle}_ttft_ms", THROUGHPUT, "p95_ttft_ms")
        figures = known(dict(zip(names, self.measured, strict=True)))
        judged = range(self.warm_up_requests, traffic.expected_requests)
        return Observation(self.run_id, self.split, traffic, self.config, figures, judged)

    def simulate(self, constants: Constants) -> Figures:
        return self.simulate_on(self.estimate(constants))

    def simulate_on(self, profile: Profile) -> Figures:
        figures = [
            self._figures(each, simulate(profile, each, self.config)) for each in self.replays
        ]
        return Figures(*np.median(figures, axis=0))

    def _with_room(self, profile: Profile) -> Profile:
        """The server did start, so it had at least the KV cache that its longest request needs."""
        slots, rank = self.config.slots, self.config.max_rank or 1
        needed = profile.engine.max_model_len + 2 * profile.engine.block_tokens
        lacking = needed - profile.memory.room_tokens(slots, rank)
        if profile.starts(slots, rank, needed):
            return profile
        tokens = profile.memory.kv_tokens_without_slots + lacking
        return profile.with_changes(memory={"kv_tokens_without_slots": tokens})

    def _figures(self, replay: Replay, outcome: Outcome) -> Figures:
        requests = np.sort(outcome.requests, order="arrival_s")[self.warm_up_requests :]
        start_s = requests["arrival_s"][0] if self.warm_up_requests else 0
        end_s = (requests["arrival_s"] + requests["e2e_ms"] / 1e3).max()
        tokens = outcome.output_tok_s * outcome.duration_s * len(requests) / outcome.finished
        middle = np.nanmedian if self.has_medians else np.nanmean
        return Figures(
            float(middle(requests["tpot_ms"])),
            float(middle(requests["ttft_ms"])),
            tokens / (end_s - start_s),
            float(np.percentile(requests["ttft_ms"], 95)),
        )


def read_rows(folder: Path, *names: str) -> list[Any]:
    """The rows of some tables as named tuples, with None for an empty cell."""
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(f"{folder} has no {missing[0]}. Give the folder of public runs.")
    tables = [pd.read_csv(folder / name, dtype={"vllm_version": str}) for name in names]
    rows = pd.concat(tables).astype(object)
    return list(rows.where(rows.notna(), None).itertuples())


def whole(cell: Any) -> int | None:
    return None if cell is None else int(cell)


def truth(cell: Any) -> bool | None:
    return None if cell is None else str(cell) in ("True", "yes")


def read_public_runs(folder: Path) -> list[PublicRun]:
    try:
        return list(_runs(folder))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The tables in {folder} are not as docs/maintaining.md describes them ({error})."
        ) from error


def _runs(folder: Path) -> Iterator[PublicRun]:
    logged = pd.DataFrame(read_rows(folder, _REQUESTS_TABLE))
    for row in filter(_can_be_replayed, read_rows(folder, *_TABLES)):
        if row.source == "llmservingsim":
            replays: tuple[Replay, ...] = (_logged_replay(logged[logged.run_id == row.run_id]),)
        elif row.source == "rtx4090-lora":
            replays = tuple(_seeded_replay(row, seed) for seed in _LORA_SEEDS)
        else:
            replays = (_replay(row),)
        longest_tokens = max(replay.longest_request_tokens for replay in replays)
        has_medians = row.source == "accelmark"
        yield PublicRun(
            row.run_id,
            row.source,
            TEST if _is_test(row) else FIT,
            _server(row, folder, longest_tokens),
            ServerConfig(
                int(row.max_loras or 0),
                max_rank=int(row.max_lora_rank or 8),
                prefix_caching=truth(row.prefix_caching),
                cold_start=False,
            ),
            replays,
            _measured(row, has_medians),
            has_medians,
            _LORA_WARM_UP * (row.source == "rtx4090-lora"),
            _caveat(row),
        )


def _is_test(row: Any) -> bool:
    return (
        (row.source, row.gpu) in (("inferencex", "h200-sxm"), ("gpustack", "a100-sxm-80gb"))
        or row.source == "llmservingsim"
        or (row.source, row.max_loras) == ("rtx4090-lora", 8)
    )


def _caveat(row: Any) -> str:
    caveats = {
        "overloaded": row.source == "blis-training" and row.mean_ttft_ms > 10_000,
        # With that many, their TPOT is under the time to read the weights that they touch.
        "unstated limits": row.source == "nvidia" or (row.source, row.load) == ("inferencex", 512),
        "short outputs": row.source == "gpustack" and row.mean_output_tokens <= 50,
    }
    return next((caveat for caveat, applies in caveats.items() if applies), "")


def _can_be_replayed(row: Any) -> bool:
    """AccelMark's old engine schedules otherwise, so only its runs without a queue are taken."""
    if row.gpu not in known_gpus() or (row.replicas_dp or 1) > 1 or row.flags == "requests_failed":
        return False
    if row.source != "accelmark":
        return True
    if row.load_kind == "batch":  # these compare the weight types, on a GPU with room for them all
        return "suite_C" in row.note and known_gpus()[row.gpu].memory_gib > 24
    return row.load_kind == "concurrency" and row.load <= 8


def _measured(row: Any, has_medians: bool) -> Figures:
    tpot_ms = row.median_tpot_ms if has_medians else row.mean_tpot_ms
    ttft_ms = row.median_ttft_ms if has_medians else row.mean_ttft_ms
    # Repeated prompts hit the prefix cache in some of AccelMark's requests, and not in others.
    if row.source == "accelmark" and (row.load > 1 or "prompts_repeat" in str(row.flags)):
        ttft_ms = None
    is_cached = "prompts_repeat" in str(row.flags) and "longctx" in str(row.length_spread)
    figures = (tpot_ms, ttft_ms, None if is_cached else row.output_tok_s, row.p95_ttft_ms)
    return Figures(*(np.nan if figure is None else float(figure) for figure in figures))


def _server(row: Any, folder: Path, longest_tokens: int) -> Server:
    gpu = known_gpus()[row.gpu]
    options = Options(
        tensor_parallel=int(row.gpus_tp),
        quantization=row.weight_dtype if row.weight_dtype in WEIGHT_TYPES else None,
        kv_dtype=row.kv_dtype,
        vllm_version=row.vllm_version,
        max_num_seqs=whole(row.max_num_seqs),
        max_num_batched_tokens=whole(row.max_num_batched_tokens),
        max_model_len=max(whole(row.max_model_len) or 0, longest_tokens),
        gpu_memory_utilization=row.gpu_memory_utilization,
        async_scheduling=truth(row.async_scheduling),
        enforce_eager=bool(truth(row.enforce_eager)),
    )
    files = find_model(folder / "models" / f"{row.shape}.json")
    return Server(gpu, files._replace(name=row.shape), options)


def _replay(row: Any) -> Replay:
    generator = np.random.default_rng(0)
    count = int(row.requests or _REQUESTS_PER_CLIENT * row.load)
    if row.source == "accelmark" and row.load_kind == "concurrency":
        count = _MOST_LONE_REQUESTS * int(row.load)
    elif row.load_kind == "rate" and row.mean_ttft_ms < 10_000:
        count = min(count, _MOST_STEADY_REQUESTS)
    prompts, outputs = _lengths(row, count, generator)
    turn, adapters = np.arange(count), int(row.lora_adapters or 0)
    adapter = turn % adapters if adapters else np.full(count, BASE_MODEL)
    if row.lora_popularity == "75% to one":
        adapter = np.where(turn % 4, 0, 1 + turn // 4 % (adapters - 1))
    more: dict[str, Any] = {}
    if row.load_kind == "concurrency":
        more["concurrency"] = int(row.load)
    if row.source == "blis-training":  # it sends the same prompts again and again
        more["prefix_id"] = generator.integers(int(row.distinct_prompts), size=count)
        more["prefix_tokens"] = prompts
    arrival_s = turn / row.load if row.load_kind == "rate" else np.zeros(count)
    ranks = [int(row.max_lora_rank)] * adapters if adapters else []
    return Replay(arrival_s, adapter, prompts, outputs, ranks, **more)


def _lengths(row: Any, count: int, generator: np.random.Generator) -> tuple[Any, Any]:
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
    if row.source == "accelmark":  # uneven answers keep its clients from moving in step
        return np.full(count, round(prompt)), np.round(output * np.linspace(0.5, 1.5, count))[
            generator.permutation(count)
        ]
    return np.full(count, round(prompt)), np.full(count, round(output))


def _seeded_replay(row: Any, seed: int) -> Replay:
    generator, count = np.random.default_rng(seed), int(row.requests) + _LORA_WARM_UP
    arrival_s = generator.exponential(1 / row.load, count).cumsum()
    adapter, adapters = np.full(count, BASE_MODEL), int(row.lora_adapters)
    if adapters:
        adapter = generator.choice(adapters, count, p=np.full(adapters, 1 / adapters))
    prompts, outputs = (
        np.full(count, int(mean)) for mean in (row.mean_prompt_tokens, row.mean_output_tokens)
    )
    return Replay(arrival_s, adapter, prompts, outputs, [int(row.max_lora_rank or 8)] * adapters)


def _logged_replay(requests: pd.DataFrame) -> Replay:
    """A request that shares a prefix names an earlier one that has it."""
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
