"""`loratwin memory`: what the slots cost, and whether vLLM starts."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratwin.cli import options, output
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.core.errors import InputError
from loratwin.core.units import parse_bytes

if TYPE_CHECKING:
    from loratwin.core.estimate.server import Server


@chooses_profile("--model", "--base-model")
def memory(
    choice: ProfileChoice,
    slots: Annotated[int, typer.Option(help="G, vLLM's --max-loras.")],
    rank: Annotated[
        int | None, typer.Option(help="The largest adapter's rank. --slots 0 needs none.")
    ] = None,
    adapters: Annotated[
        int | None, typer.Option(help="N, vLLM's --max-cpu-loras.  [default: the slots]")
    ] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(help="Of one GPU, as vLLM logs it, such as 79.19GiB.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what the slots cost, how much KV cache is left, and whether vLLM starts."""
    from loratwin.core.estimate.budget import memory_figures
    from loratwin.core.estimate.constants import shipped_constants
    from loratwin.core.estimate.profile import profile_of
    from loratwin.core.estimate.server import DEFAULT_MAX_RANK
    from loratwin.core.search.cautions import missing_checkpoint

    if rank is None and (slots or adapters):
        raise InputError("Give --rank, the largest adapter's rank, which sets the size of a slot.")
    rank = DEFAULT_MAX_RANK if rank is None else rank
    refusal, warnings = None, list[str]()
    if choice.profile and not gpu_memory:
        profile, warnings = choice.load()
        basis = f"From the profile {profile.name}, a fit to measured server starts."
        if profile.estimate:
            basis = f"From the profile {profile.name}. An estimate, not measured."
    elif choice.model and (gpu_memory or choice.gpu_type) and not choice.profile:
        server = _server(choice, choice.model, gpu_memory)
        profile, refusal = profile_of(server, shipped_constants()), server.refusal
        basis = _basis(server)
        warnings += missing_checkpoint(profile)
        if server.is_before_model:
            warnings.append(
                f"vLLM {server.vllm_version} cannot run this model. Give --vllm-version."
            )
    else:
        raise InputError(
            "Give --profile alone, or --model with --gpu-type or --gpu-memory and its settings."
        )
    if profile.estimate:
        basis += f" {shipped_constants().memory_error}"
    if profile.tokens_to_start() < profile.engine.max_model_len:
        basis += (
            f" Not every layer keeps every token, so one sequence of max_model_len needs only "
            f"{profile.tokens_to_start():,} KV tokens."
        )
    figures = memory_figures(profile, slots, rank, adapters, refusal)
    output.print_warnings(warnings)
    if as_json:
        output.print_json(figures | {"is_estimate": bool(profile.estimate), "basis": basis})
    else:
        _print_figures(figures, profile.gpus_per_server)
        print(f"\n{basis}")


def _server(choice: ProfileChoice, model: str, gpu_memory: str | None) -> "Server":
    from loratwin.core.estimate.gpus import find_gpu, gpu_with_memory
    from loratwin.core.estimate.model_files import find_model
    from loratwin.core.estimate.server import Options, Server

    gpu = find_gpu(choice.gpu_type) if choice.gpu_type else None
    if gpu_memory or gpu is None:
        gpu = gpu_with_memory(parse_bytes("--gpu-memory", str(gpu_memory)) / 2**30, gpu)
    return Server(gpu, find_model(model), Options(**choice.settings))


def _basis(server: "Server") -> str:
    from loratwin.core.estimate.gpu_memory import GIB, weight_bytes, working_bytes

    is_default = server.options.gpu_memory_utilization is None
    whose = " (that version's default --gpu-memory-utilization)" * is_default
    return (
        f"Computed from the model's shape for vLLM {server.vllm_version}, with "
        f"{server.utilisation:.0%} of each GPU's {server.gpu.memory_gib:.2f} GiB{whose}: "
        f"{weight_bytes(server) / GIB:.2f} GiB of weights. An estimate, not measured: "
        f"{working_bytes(server) / GIB:.2f} GiB of working memory at --max-num-seqs "
        f"{server.limits.sequences} and --max-num-batched-tokens "
        f"{server.limits.batched_tokens}."
    )


def _print_figures(figures: dict[str, Any], gpus: int) -> None:
    each = " on each GPU" if gpus > 1 else ""
    output.print_pairs(
        {
            "Slots": f"{figures['slots']:,} of rank {figures['max_lora_rank']} take "
            f"{figures['slots_gib']:,.2f} GiB{each}, at {figures['slot_mib']:,.1f} MiB each",
            "KV cache": f"{figures['kv_tokens']:,} tokens, in {figures['kv_gib']:,.2f} GiB{each}",
            "Starts": _verdict(figures),
            "Most slots that start": f"{figures['max_slots']:,}",
            "Sequences of max_model_len": f"{figures['max_concurrency']:,.2f} at once",
            "Longest max_model_len": f"{figures['longest_model_len']:,}",
            "Host memory": f"{figures['adapters']:,} adapters pin {figures['host_gib']:,.2f} GiB",
        }
    )


def _verdict(figures: dict[str, Any]) -> str:
    if figures["refusal"]:
        return f"no: {figures['refusal']}"
    needs = f"one sequence of max_model_len {figures['max_model_len']:,}"
    mend = "Use fewer slots, or lower --max-model-len."
    if figures["is_marginal"]:
        likely, gap = ("yes", "to spare") if figures["starts"] else ("no", "too little")
        return (
            f"marginal, probably {likely}: {abs(figures['spare_gib']):.2f} GiB {gap} for {needs}, "
            f"and real starts vary by more. {mend}"
        )
    if figures["starts"]:
        return f"yes: it holds {needs}"
    if not figures["kv_tokens"]:
        mend = "Use fewer slots, quantised weights or more GPUs."
    return f"no: it cannot hold {needs}. {mend}"
