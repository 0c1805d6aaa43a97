"""The public runs of each site: those of one source, which share their errors.

`docs/maintaining.md` describes the folder that holds them.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.estimate.gpus import known_gpus
from loratwin.core.estimate.model_files import ModelFiles, find_model
from loratwin.core.estimate.quantization import WEIGHT_TYPES
from loratwin.core.estimate.server import Options, Server
from loratwin.core.profile import load_profile
from loratwin.core.profile.shapes import config_of
from loratwin.core.twin import ServerConfig
from loratwin.core.twin.routers import Router, Scorers, Weights
from loratwin.core.workload import Lengths, Replay, Scenario
from loratwin.measure import Measurements
from loratwin.measure.fit_estimates import families, site_traffic
from loratwin.measure.fit_estimates.public_runs import FIT, TEST, Figures, PublicRun

# Each site's name in tables, and whose runs they are.
SITES = {
    "paper": ("The paper, H100 64 GB", "Agulló and others (arXiv 2508.08343)"),
    "a100-lora-chat": ("A100 chats", "Divyansh8321/lora-serve-sim"),
    "b200-lora-one": ("B200, one adapter", "pbpatre/llmd-lora-routing-bench"),
    "h100-fleet": ("Fleet of four H100s", "kalantar-msb/lora-2"),
    "rtx4090-lora": ("RTX 4090 study", "brianosaurus/multilora-serving-study"),
    "a10-lora": ("A10 study", "MicheleCampi/lora-multitenancy-experiment"),
    "a100-pair": ("A100, LoRA off and on", "vLLM's pull request 11267"),
    "h100-nvl-pair": ("H100 NVL, LoRA off and on", "a public report whose address was not kept"),
    "inferencex": ("InferenceX", "SemiAnalysis, as NVIDIA's aisimulate wheel holds them"),
    "gpustack": ("GPUStack", "gpustack/gpustack"),
    "blis-training": ("BLIS", "inference-sim/training"),
    "llmservingsim": ("LLMServingSim", "KAIST (casys-kaist/LLMServingSim)"),
    "accelmark": ("AccelMark", "FreedomIntelligence/AccelMark"),
    "l4": ("L4", "Aman12x/vllm-serving-bench"),
    "a10g-small": ("A10G, small models", "Manas Pathak (mapathak-commits/inference-wall)"),
    "a10g-8b": ("A10G, 3 to 8B", "Varad More (varad-more/inference-engine-benchmark-system)"),
    "rtx4090-gptq": ("RTX 4090, GPTQ", "lifenyan/inference-lab"),
    "a100-eagle3": ("A100, EAGLE-3", "manojarulmurugan/SpecDecoding-Study-vLLM-SGLang"),
    "cloudrift": ("CloudRift", "cloudrift-ai/deplodock"),
    "mlenergy": ("ML.ENERGY", "ml-energy/leaderboard"),
    "llm-d": ("llm-d's routers", "llm-d/llm-d-kv-cache"),
    "nvidia": ("NVIDIA", "NVIDIA's aisimulate wheel"),
}
# The RTX 4090's study: its seeds, and the requests that warm up each run.
_SEEDS, _WARM_UP = (1, 2, 3), 50
# In-process, vLLM's new engine takes this many requests at once unless it is told otherwise.
_IN_PROCESS_SEQUENCES = 128
# llm-d's second experiment names no GPU, but its KV cache is that of two H100s.
_ROUTED_SERVERS = {37: ("llama-3.1-70b", 4), 73: ("qwen3-32b", 2)}
_ROUTERS: dict[str, Router] = {"load": Scorers(prefix=0), "random": Weights()}
_EXAONE = {"model_type": "llama", "hidden_size": 2560, "intermediate_size": 7168}
_EXAONE |= {"num_hidden_layers": 30, "num_attention_heads": 32, "num_key_value_heads": 8}
_EXAONE |= {"vocab_size": 102_400, "tie_word_embeddings": True}


def read_public_runs(folder: Path, paper: Iterable[Measurements] = ()) -> list[PublicRun]:
    """`paper` are the measurements of its testbeds."""
    try:
        runs = [*_listed_runs(folder), *_fleet_runs(folder), *_pairs(folder), *routed_runs(folder)]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"The tables in {folder} are not as docs/maintaining.md describes them ({error})."
        ) from error
    return runs + [run for each in paper for run in _paper_runs(each)]


def read_rows(folder: Path, *names: str) -> list[Any]:
    """The rows of some tables as named tuples, with None for an empty cell."""
    tables = (_table(folder, name) for name in names)
    rows = pd.concat(families.completed(t) if "baseline_run" in t else t for t in tables).astype(
        object
    )
    return list(rows.where(rows.notna(), None).itertuples())


def whole(cell: Any) -> int | None:
    return None if cell is None else int(cell)


def truth(cell: Any) -> bool | None:
    return None if cell is None else str(cell) in ("True", "yes")


def _file(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise InputError(f"{folder} has no {name}. Give the folder of public runs.")
    return folder / name


def _table(folder: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(_file(folder, name), dtype={"vllm_version": str})


@cache
def _server(folder: Path, gpu: str, shape: str, options: Options) -> Server:
    """Runs share their server where they can, so that a fit estimates it once."""
    path = folder / "models" / f"{shape}.json"
    files = find_model(path if path.exists() else shape)
    return Server(known_gpus()[gpu], files._replace(name=shape), options)


def _listed_runs(folder: Path) -> list[PublicRun]:
    tables = ("runs.csv", "reported.csv", "sites.csv", "families.csv")
    rows = list(filter(_can_be_replayed, read_rows(folder, *tables)))
    return families.as_gains(list(_runs_of(folder, rows)), rows)


def _runs_of(folder: Path, rows: list[Any]) -> Iterator[PublicRun]:
    logged = _table(folder, "llmservingsim_requests.csv")
    chats = _table(folder, "a100_chat_requests.csv").sort_values("due_s", kind="stable")
    for row in rows:
        more: dict[str, Any] = {}
        if row.source == "llmservingsim":
            traffic = [site_traffic.logged(logged[logged.run_id == row.run_id])]
        elif row.source == "rtx4090-lora":
            count, more["warm_up_requests"] = int(row.requests) + _WARM_UP, _WARM_UP
            traffic = [site_traffic.seeded(row, seed, count) for seed in _SEEDS]
        elif row.load_kind == "sessions":
            turns = chats[(chats.load == row.load) & (chats.seed == row.seed)]
            traffic = [site_traffic.chatted(row, turns)]
            more = {"chats": turns.chat.to_numpy(), "kv_tokens": int(row.kv_tokens)}
        else:
            replay, more["warm_up_requests"] = site_traffic.described(row)
            traffic = [replay]
        options = _options(folder, row, max(each.longest_request_tokens for each in traffic))
        config = ServerConfig(
            int(row.max_loras or 0),
            max_rank=int(row.max_lora_rank or 8),
            prefix_caching=truth(row.prefix_caching),
            cold_start=False,
        )
        split, server = TEST if _is_test(row) else FIT, _server(folder, row.gpu, row.shape, options)
        more |= _measured(row) | {"caveat": _caveat(row)}
        yield PublicRun(row.run_id, row.source, split, server, config, tuple(traffic), **more)


def _is_test(row: Any) -> bool:
    if row.is_test is not None:
        return bool(row.is_test)
    return (
        (row.source, row.gpu) in (("inferencex", "h200-sxm"), ("gpustack", "a100-sxm-80gb"))
        or row.source == "llmservingsim"
        or (row.source, row.max_loras) == ("rtx4090-lora", 8)
    )


def _caveat(row: Any) -> str:
    caveats = {
        "overloaded": row.source == "blis-training" and row.mean_ttft_ms > 10_000,
        "lost requests": row.flags == "requests_failed",
        # With that many, their TPOT is under the time to read the weights that they touch.
        "unstated limits": row.source == "nvidia" or (row.source, row.load) == ("inferencex", 512),
        "short outputs": row.source == "gpustack" and row.mean_output_tokens <= 50,
        # Most are of the old engine, which schedules otherwise, and the others start cold.
        "queues": (row.source, row.load_kind) == ("accelmark", "rate"),
    }
    return next((caveat for caveat, applies in caveats.items() if applies), "")


def _can_be_replayed(row: Any) -> bool:
    if row.gpu not in known_gpus() or (row.replicas_dp or 1) > 1:
        return False
    if row.source != "accelmark" or row.load_kind == "rate":
        return row.load_kind == "rate" or row.flags != "requests_failed"
    if row.load_kind == "batch":  # these compare the weight types, on a GPU with room for them all
        return "suite_C" in row.note and known_gpus()[row.gpu].memory_gib > 24
    return row.load <= 8 and row.flags != "requests_failed"


def _measured(row: Any) -> dict[str, Any]:
    """The mean of a latency where the source gives it, and else the median."""
    tpot_ms, ttft_ms = row.mean_tpot_ms, row.mean_ttft_ms
    if row.mean_e2e_ms and not (tpot_ms or row.median_tpot_ms):
        tpot_ms = (row.mean_e2e_ms - row.p99_ttft_ms) / (row.mean_output_tokens - 1)
    middles = ("mean" if ms else "p50" for ms in (tpot_ms, ttft_ms))
    statistics = (*middles, "p95" if row.p95_ttft_ms else "p99")
    tpot_ms, ttft_ms = tpot_ms or row.median_tpot_ms, ttft_ms or row.median_ttft_ms
    # Repeated prompts hit the prefix cache in some of AccelMark's requests, and not in others.
    repeats = "prompts_repeat" in str(row.flags)
    if row.source == "a10g-8b" or (row.source == "accelmark" and (row.load > 1 or repeats)):
        ttft_ms = None
    tokens_per_s = None if repeats and "longctx" in str(row.length_spread) else row.output_tok_s
    bound = row.p99_ttft_bound_ms or ""
    tail_ms = (row.p95_ttft_ms or row.p99_ttft_ms or bound[1:]) if row.load_kind == "rate" else None
    figures = (tpot_ms, ttft_ms, tokens_per_s, tail_ms)
    return {
        "measured": Figures(*(float(figure or np.nan) for figure in figures)),
        "statistics": statistics,
        "tail_bound": bound.startswith(">") - bound.startswith("<"),
    }


def _options(folder: Path, row: Any, longest_tokens: int) -> Options:
    is_in_process = _caveat(row) == "queues" and not row.vllm_version.startswith("0.7.")
    return Options(
        tensor_parallel=int(row.gpus_tp),
        quantization=row.weight_dtype if row.weight_dtype in WEIGHT_TYPES else None,
        kv_dtype=row.kv_dtype,
        vllm_version=row.vllm_version,
        max_num_seqs=whole(row.max_num_seqs) or (_IN_PROCESS_SEQUENCES if is_in_process else None),
        max_num_batched_tokens=whole(row.max_num_batched_tokens),
        max_model_len=max(whole(row.max_model_len) or 0, longest_tokens),
        gpu_memory_utilization=row.gpu_memory_utilization,
        async_scheduling=truth(row.async_scheduling),
        enforce_eager=bool(truth(row.enforce_eager)),
        tokens_per_step=row.acceptance_length,
        **noted_options(folder, row.shape, f"{row.note} speculative {row.speculative}"),
    )


def noted_options(folder: Path, shape: str, note: str) -> dict[str, Any]:
    """Those of a row's note. EAGLE-3's draft is named after the model, less its weight type."""
    state = re.search(r"--mamba-ssm-cache-dtype (\w+)", note)
    options = {"state_dtype": state and state[1], "language_model_only": "-model-only" in note}
    if not (found := re.search(r"speculative (\w+) (\d+)", note)):
        return options
    draft = folder / "models" / f"eagle3-{shape.removesuffix('-awq')}.json"
    source = draft if found[1] == "eagle3" else found[1]
    return options | {"draft_model": source, "draft_tokens": int(found[2])}


def _fleet_runs(folder: Path) -> Iterator[PublicRun]:
    """Four H100s with 3 slots each, whose rows are the table of nine columns in `README.md`."""
    limits: dict[str, Any] = {"max_num_seqs": 64, "max_model_len": 8192}
    options = Options(
        vllm_version="0.30.0", gpu_memory_utilization=0.9, enforce_eager=True, **limits
    )
    server = _server(folder, "h100-sxm", "granite-3.1-2b", options)
    config = ServerConfig(3, 8, 32, cold_start=False, prefix_caching=False)
    text = _file(folder, "README.md").read_text("utf-8").replace(",", "")
    for number, line in enumerate(re.findall(r"^((?:\| [\d.]+ ){8})\|[\d ]*\|$", text, re.M)):
        rate, zipf, output, count, p50_s, _, p99_s, tpot_ms = map(float, line.split("|")[1:])
        traffic = (
            site_traffic.skewed(rate, zipf, output, int(count), [32] * 27, s) for s in _SEEDS
        )
        yield PublicRun(
            *(f"h100-fleet-{number}", "h100-fleet", FIT, server, config, tuple(traffic)),
            Figures(tpot_ms, 1e3 * p50_s, tail_ttft_ms=1e3 * p99_s),
            statistics=("p50", "p50", "p99"),
            replicas=4,
            router=Scorers(queue=2, kv_cache=2, prefix=3, lora=6),
        )


def _pairs(folder: Path) -> Iterator[PublicRun]:
    """Throughput with LoRA on and off. What their sources leave out is assumed here."""
    pool, count = Lengths.sharegpt(), 1000
    chosen = np.random.default_rng(0).choice(len(pool.prompt_tokens), count)
    lengths = pool.prompt_tokens[chosen], pool.output_tokens[chosen]
    batch = Replay(np.zeros(count), np.zeros(count), *lengths, [8])
    old = _server(folder, "a100-sxm-80gb", "llama-2-7b", Options(vllm_version="0.6.5"))
    alone = Replay([0] * 4, [0] * 4, [256] * 4, [256] * 4, [16], concurrency=1)
    small = Server(
        known_gpus()["h100-nvl"], ModelFiles("exaone", _EXAONE), Options(max_model_len=512)
    )
    pairs = {"a100-pair": (old, batch, 7.60 / 11.45), "h100-nvl-pair": (small, alone, 210 / 346)}
    for site, (server, traffic, share) in pairs.items():
        config = ServerConfig(1, max_rank=int(traffic.ranks[0]), cold_start=False)
        measured = Figures(output_tok_s=share)
        run = PublicRun(site, site, FIT, server, config, (traffic,), measured)
        yield replace(run, baseline=run.without_adapters())


def routed_runs(folder: Path) -> Iterator[PublicRun]:
    """They show the order of the routers, and say little of the estimate's error."""
    for row in read_rows(folder, "router_runs.csv"):
        shape, gpus = _ROUTED_SERVERS[row.experiment]
        options = Options(tensor_parallel=gpus, max_model_len=16384)
        traffic, warm_up_requests = site_traffic.staged(row)
        yield PublicRun(
            *(f"{row.experiment} {row.router} {row.rate}", "llm-d", TEST),
            *(_server(folder, "h100-sxm", shape, options), ServerConfig(0), (traffic,)),
            Figures(ttft_ms=row.mean_ttft_ms, tail_ttft_ms=row.p90_ttft_ms),
            statistics=("mean", "mean", "p90"),
            warm_up_requests=warm_up_requests,
            kv_tokens=row.kv_tokens,
            replicas=row.replicas,
            router=_ROUTERS.get(row.router.partition("-")[0], Scorers()),
            caveat="routers",
        )


def _paper_runs(measurements: Measurements) -> Iterator[PublicRun]:
    """Those that started, and whose client kept up."""
    testbed, runs = measurements.testbed, measurements.runs
    engine, lengths = testbed.engine, load_profile(testbed.name).lengths
    options = Options(
        vllm_version=engine.vllm_version,
        max_num_seqs=engine.max_sequences,
        max_num_batched_tokens=engine.max_batched_tokens,
        max_model_len=engine.max_model_len,
    )
    files = ModelFiles(testbed.model.name, config_of(testbed.model))
    server = Server(known_gpus()["h100-64gb"], files, options)
    config = ServerConfig(0, prefix_caching=False)
    for run in runs[(runs.status != "no_memory") & ~runs.client_behind].itertuples():
        scenario = Scenario.parse(run.rates, run.ranks)
        yield PublicRun(
            *(f"{testbed.name}-{run.Index}", "paper", run.split, server),
            replace(config, slots=run.slots, max_rank=run.max_rank),
            (scenario.workload(run.adapters, lengths, round(run.duration_s)),),
            Figures(run.mean_tpot_ms, run.p50_ttft_ms, run.output_tok_s, run.p99_ttft_ms),
            statistics=("mean", "p50", "p99"),
            caveat="queue full" * run.queue_full,
        )
