"""How far an estimate can be trusted: its errors on like set-ups, and what no real run backs."""

import math
from collections.abc import Sequence

from loratwin.estimate.constants import GroupError
from loratwin.estimate.gpus import known_gpus
from loratwin.estimate.quantization import WEIGHT_ONLY
from loratwin.estimate.server import Server

_NEWEST_RUN = (0, 34, 999)
_LARGEST_SERVER_GPUS = 8
_ENOUGH_TEST_RUNS = 5


def statement(server: Server, errors: Sequence[GroupError]) -> str:
    alike = map(_describe, _like_groups(server, errors))
    return " ".join(["This profile is estimated, not measured.", *alike])


def error_pct(server: Server, errors: Sequence[GroupError]) -> float | None:
    """The larger of the stated errors in speed, with and without adapters."""
    figures = (group.tpot_pct or group.throughput_pct for group in _like_groups(server, errors))
    return max(filter(None, figures), default=None)


def cautions(server: Server, errors: Sequence[GroupError]) -> tuple[str, ...]:
    gpu, model = server.gpu, server.model
    kernel = server.weights.kernel_on(gpu.capability)
    has_runs = any(each.gpu_type == gpu.name for each in errors)
    doubts = {
        f"the GPU {gpu.name}": not has_runs,
        f"vLLM {server.vllm_version}, which is newer than all of them": server.release
        > _NEWEST_RUN,
        f"servers of over {_LARGEST_SERVER_GPUS} GPUs": server.gpus > _LARGEST_SERVER_GPUS,
        "images or sound, since only text is simulated": model.tower_weights > 0,
        f"vLLM {server.vllm_version}, which is too old to run this model": server.is_before_model,
        "32-bit weights": server.value_bytes == 4,
        "a dense model in MXFP4": kernel == "mxfp4" and not model.has_experts,
        "experts with 4-bit integer weights": server.weights.name == "w4a16"
        and kernel == WEIGHT_ONLY
        and model.has_experts,
    }
    return _no_evidence(doubts)


def checkpoint_cautions(server: Server) -> tuple[str, ...]:
    if server.weights == server.stored_weights or server.quantizes_at_start:
        return ()
    return (
        f"The files of {server.model.shape.name} do not hold {server.weights.name} weights. "
        "Serve a checkpoint that does.",
    )


def lora_cautions(server: Server) -> tuple[str, ...]:
    doubts = {
        "LoRA on a mixture of experts": server.model.has_experts,
        "LoRA with tensor parallelism": server.gpus > 1,
        "LoRA on quantised weights": server.weights.bytes_per_weight < 2,
    }
    return _no_evidence(doubts)


def _no_evidence(doubts: dict[str, bool]) -> tuple[str, ...]:
    topics = [topic for topic, applies in doubts.items() if applies]
    return (f"The real runs hold no evidence for: {'; '.join(topics)}.",) if topics else ()


def _like_groups(server: Server, errors: Sequence[GroupError]) -> list[GroupError]:
    kinds = ([each for each in errors if each.has_lora == has_lora] for has_lora in (False, True))
    return [group for kind in kinds if (group := _most_alike(server, kind))]


def _most_alike(server: Server, groups: list[GroupError]) -> GroupError | None:
    """First by the kind of model, then by the GPU. Runs that were not fitted on come first."""
    gpu, lineage = server.gpu, [each.name for each in server.gpu.lineage]

    def distance(group: GroupError) -> tuple:
        other = known_gpus()[group.gpu_type]
        kinship = lineage.index(other.name) if other.name in lineage else len(lineage)
        ratios = (other.bandwidth_gb_s / gpu.bandwidth_gb_s, other.tflops / gpu.tflops)
        return (
            group.has_experts != server.model.has_experts,
            kinship,
            sum(abs(math.log(ratio)) for ratio in ratios),
            not (group.is_test and group.runs >= _ENOUGH_TEST_RUNS),
            -group.runs,
        )

    return min(groups, key=distance, default=None)


def _describe(group: GroupError) -> str:
    figures = {"TPOT": group.tpot_pct, "TTFT": group.ttft_pct, "throughput": group.throughput_pct}
    figures["p95 TTFT"] = group.p95_ttft_pct
    errors = ", ".join(
        f"{name} {max(1, pct):.0f}%" for name, pct in figures.items() if pct is not None
    )
    kind = "mixtures of experts" if group.has_experts else "dense models"
    return (
        f"{'With' if group.has_lora else 'Without'} adapters, its mean error on {group.runs} real "
        f"run{'s' * (group.runs > 1)} of {kind} on {group.gpu_type}, "
        f"{'not ' * group.is_test}fitted on, is: {errors}."
    )
