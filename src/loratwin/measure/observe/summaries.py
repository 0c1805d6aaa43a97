"""Observations from the summaries that `vllm bench serve` and AIPerf save."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError, model_validator

from loratwin.core.errors import InputError
from loratwin.core.profile.speculation import Drafts
from loratwin.core.storage.files import first_problem, read_bytes
from loratwin.core.tables.records import json_values
from loratwin.core.twin import ServerConfig
from loratwin.core.workload import BASE_MODEL, Replay
from loratwin.core.workload.prefixes import with_system_prompts
from loratwin.core.workload.requests import MAX_DURATION_S, MAX_TOKENS
from loratwin.measure.observation import THROUGHPUT, Observation, just_long_enough, known

_MOST_BYTES = 256 * 2**20
_MOST_REQUESTS = 100_000
_MS_PER_UNIT = {"ms": 1, "s": 1e3, "sec": 1e3, "us": 1e-3, "ns": 1e-6}
_UNSTEADY = r"^(?!warmup).*(ramp|series|schedule|prefill_concurrency|adaptive_scale$)"
_Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS)]


def _measurable(value: float) -> float:
    """A benchmark writes 0 or NaN for what it did not measure."""
    if not (value == 0 or math.isnan(value) or 1e-3 <= value <= 1e8):
        raise ValueError(f"no server gives {value:g}")
    return value


_Figure = Annotated[float, AfterValidator(_measurable)]


class Summary(BaseModel):
    """By the keys of `vllm bench serve --save-result`. `--save-detailed` adds the lengths."""

    completed: int = Field(ge=1, le=_MOST_REQUESTS)
    total_input_tokens: float = Field(ge=1, allow_inf_nan=False)
    total_output_tokens: float = Field(ge=1, allow_inf_nan=False)
    request_rate: float = Field(gt=0)
    burstiness: float = Field(default=1, ge=0.01)
    max_concurrency: int | None = Field(default=None, ge=1, le=_MOST_REQUESTS)
    ramp_up_strategy: Literal["linear", "exponential"] | None = None
    ramp_up_start_rps: float = Field(default=1, ge=0.01, le=1e6)
    ramp_up_end_rps: float = Field(default=1, ge=0.01, le=1e6)
    models: list[str] = Field(default_factory=list)  # AIPerf's
    start_times: list[FiniteFloat] = Field(default_factory=list)
    output_throughput: _Figure = math.nan
    mean_ttft_ms: _Figure = math.nan
    median_ttft_ms: _Figure = math.nan
    mean_tpot_ms: _Figure = math.nan
    input_lens: list[_Tokens] = Field(default_factory=list)
    output_lens: list[_Tokens] = Field(default_factory=list)
    spec_decode_accepted_tokens: int | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _can_be_replayed(self) -> "Summary":
        if len(self.input_lens) != len(self.output_lens):
            raise ValueError("input_lens and output_lens differ in length")
        if max(self.total_input_tokens, self.total_output_tokens) > self.completed * MAX_TOKENS:
            raise ValueError(f"its requests have over {MAX_TOKENS:,} tokens each")
        if max(self.completed, len(self.input_lens)) >= self.request_rate * MAX_DURATION_S:
            raise ValueError("request_rate is too low for so many requests")
        return self

    @property
    def drafts(self) -> Drafts | None:
        accepted = self.spec_decode_accepted_tokens
        return (
            None
            if accepted is None
            else Drafts(self.total_output_tokens - self.completed, accepted)
        )

    def observation(
        self, name: str, config: ServerConfig, adapters: int, shared_prefix: int = 0
    ) -> Observation:
        """The benchmark picks each request's adapter at random."""
        generator, (prompts, outputs) = np.random.default_rng(0), self._lengths()
        count, arrival_s = len(prompts), self._arrivals(len(prompts), generator)
        adapter = generator.integers(adapters, size=count) if adapters else [BASE_MODEL] * count
        ranks = [config.max_rank or 1] * adapters
        requests = Replay(arrival_s, adapter, prompts, outputs, ranks).requests
        requests = with_system_prompts(requests, shared_prefix)
        traffic = Replay.of(requests, ranks, concurrency=self.max_concurrency)
        figures = {"mean_tpot_ms": self.mean_tpot_ms, "mean_ttft_ms": self.mean_ttft_ms}
        figures["p50_ttft_ms"] = self.median_ttft_ms
        if not arrival_s.any():  # at a set rate, it says more of the client
            figures[THROUGHPUT] = self.output_throughput
        config = just_long_enough(config, traffic)
        return Observation(name, "fit", traffic, config, known(figures), drafts=self.drafts)

    def _arrivals(self, count: int, generator: np.random.Generator) -> NDArray:
        shape = min(self.burstiness, 1e6)
        gaps = generator.gamma(shape, 1 / shape, count)
        is_paced = self.ramp_up_strategy or math.isfinite(self.request_rate)
        if is_paced and len(self.start_times) == count and not self.max_concurrency:
            return np.subtract(self.start_times, min(self.start_times))
        if self.ramp_up_strategy:  # the rate rises with each request, and not with time
            spaced = np.linspace if self.ramp_up_strategy == "linear" else np.geomspace
            return (gaps / spaced(self.ramp_up_start_rps, self.ramp_up_end_rps, count)).cumsum()
        # The benchmark stretches its gaps to the mean rate.
        return gaps.cumsum() * count / self.request_rate / max(gaps.sum(), 1e-300)

    def _lengths(self) -> tuple[Any, Any]:
        pairs = zip(self.input_lens, self.output_lens, strict=True)
        if done := [pair for pair in pairs if all(pair)]:
            return tuple(np.transpose(done))
        totals = (self.total_input_tokens, self.total_output_tokens)
        prompts, outputs = (
            [max(1, round(each / self.completed))] * self.completed for each in totals
        )
        return prompts, outputs


def read_summaries(path: Path) -> list[Summary]:
    """None, if it is another kind of file. `--append-result` saves one on each line."""
    is_json = path.suffix.lower() in (".json", ".jsonl") and path.is_file()
    content = (
        read_bytes(path, _MOST_BYTES) if is_json and path.stat().st_size <= _MOST_BYTES else b""
    )
    if b'"total_output_tokens"' not in content and b'"input_config"' not in content:
        return []
    try:
        records = _records(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no valid JSON ({error}). Save the result again.") from error
    try:
        fields = [_from_aiperf(each) if "input_config" in each else each for each in records]
        return [Summary.model_validate(each) for each in fields if "completed" in each]
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}. Give a finished result.") from error
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} cannot be replayed from AIPerf's summary ({str(error)[:80]}). "
            "Give its profile_export.jsonl instead."
        ) from error


def _records(content: bytes) -> list[dict[str, Any]]:
    values = json_values(content.decode("utf-8-sig"))
    records = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return [record for record in records if isinstance(record, dict)]


def _aiperf_phase(phases: list[dict[str, Any]]) -> dict[str, Any]:
    """From AIPerf 0.9, the load is a list of phases. The figures are of all but the warm-up."""
    phase, *more = (
        each
        for each in phases
        if not each.get("exclude_from_results") and each.get("kind", each.get("name")) != "warmup"
    )
    if more or phase["type"] not in ("concurrency", "poisson", "gamma", "constant"):
        raise ValueError("its load is not one steady phase")
    names = {
        "rate": "request_rate",
        "type": "request_rate_mode",
        "smoothness": "arrival_smoothness",
    }
    return {names.get(key, key): value for key, value in phase.items()}


def _from_aiperf(export: dict[str, Any]) -> dict[str, Any]:
    def latency_ms(metric: str, statistic: str) -> float:
        return float(export[metric][statistic]) * _MS_PER_UNIT[export[metric]["unit"]]

    config, count = export["input_config"], float(export["request_count"]["avg"])
    load = config.get("loadgen") or _aiperf_phase(config["phases"])
    if unsteady := [key for key in load if re.search(_UNSTEADY, key) and load[key]]:
        raise ValueError(f"its load has {unsteady[0]}")
    models = [each["name"] for each in config.get("models", {}).get("items", ())]
    burstiness = load.get("arrival_smoothness") or 1
    return {
        "models": models or config.get("endpoint", {}).get("model_names", []),
        "completed": count,
        "total_input_tokens": count * float(export["input_sequence_length"]["avg"]),
        "total_output_tokens": count * float(export["output_sequence_length"]["avg"]),
        "request_rate": load.get("request_rate") or math.inf,
        "burstiness": math.inf if load.get("request_rate_mode") == "constant" else burstiness,
        "max_concurrency": load.get("concurrency") or (None if load.get("request_rate") else 1),
        "output_throughput": export["output_token_throughput"]["avg"],
        "mean_ttft_ms": latency_ms("time_to_first_token", "avg"),
        "median_ttft_ms": latency_ms("time_to_first_token", "p50"),
        "mean_tpot_ms": latency_ms("inter_token_latency", "avg"),
    }
