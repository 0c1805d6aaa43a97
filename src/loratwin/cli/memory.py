"""`loratwin memory`: what the slots cost, and whether vLLM starts."""

from typing import Annotated, Any

import typer

from loratwin.cli import options, output
from loratwin.errors import InputError
from loratwin.units import parse_bytes

# The version whose memory use has been measured. It also leaves the least room.
_MEASURED_VERSION = "0.8.5"


def memory(
    slots: Annotated[int, typer.Option(help="G, vLLM's --max-loras.")],
    rank: Annotated[int, typer.Option(help="The largest adapter's rank.")],
    profile: Annotated[str | None, options.PROFILE] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR_OR_CONFIG_OR_HUB_ID", help="Instead of a profile.")
    ] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Of one GPU, such as 80GiB.")] = None,
    max_model_len: Annotated[int | None, typer.Option(help="[default: the model's]")] = None,
    tensor_parallel: Annotated[
        int | None, typer.Option("--tensor-parallel", "--tensor-parallel-size", help="[default: 1]")
    ] = None,
    kv_dtype: Annotated[
        str | None, typer.Option("--kv-dtype", "--kv-cache-dtype", metavar="auto|fp8")
    ] = None,
    utilisation: Annotated[
        float | None, typer.Option("--gpu-memory-utilization", help="[default: vLLM's]")
    ] = None,
    sequences: Annotated[
        int | None, typer.Option("--max-num-seqs", help="[default: vLLM's]")
    ] = None,
    vllm_version: Annotated[
        str | None, typer.Option(help=f"[default: {_MEASURED_VERSION}]")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what the slots cost, how much KV cache is left, and whether vLLM starts."""
    from loratwin.profile import load_profile
    from loratwin.profile.budget import Budget, estimate_from_config
    from loratwin.profile.shapes import find_model_config

    settings: dict[str, Any] = {
        "tensor_parallel": tensor_parallel,
        "kv_dtype": kv_dtype,
        "utilisation": utilisation,
        "sequences": sequences,
        "vllm_version": vllm_version,
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    if profile and not (model or gpu_memory or settings):
        testbed = load_profile(profile)
        budget = Budget.of_profile(testbed)
        basis = f"From the profile {testbed.name}, a fit to measured server starts."
    elif model and gpu_memory and not profile:
        gpu_bytes, config = parse_bytes("--gpu-memory", gpu_memory), find_model_config(model)
        settings.setdefault("vllm_version", _MEASURED_VERSION)
        estimate = estimate_from_config(config, model, gpu_bytes, **settings)
        length = max_model_len or config.get("max_position_embeddings")
        if length is None:
            raise InputError(f"{model} has no max_position_embeddings. Give --max-model-len.")
        budget = Budget(estimate.memory_model(), estimate.kv_bytes_per_token, length)
        basis = (
            f"Computed from the model's shape for vLLM {settings['vllm_version']}, with "
            f"{estimate.utilisation:.0%} of each GPU: {estimate.weight_bytes / 2**30:.2f} GiB of "
            f"weights. An estimate, not measured: {estimate.working_bytes / 2**30:.2f} GiB for "
            f"activations and sampling at --max-num-seqs {estimate.sequences}."
        )
    else:
        raise InputError("Give --profile alone, or --model with --gpu-memory and its settings.")
    if max_model_len is not None:
        budget = budget._replace(max_model_len=max_model_len)
    figures = budget.figures(slots, rank)
    if as_json:
        output.print_json(figures | {"is_estimate": not profile, "basis": basis})
    else:
        _print_figures(figures)
        print(f"\n{basis}")


def _print_figures(figures: dict[str, Any]) -> None:
    needs = f"one sequence of max_model_len {figures['max_model_len']:,}"
    mend = "Use fewer slots, or lower --max-model-len." if figures["kv_tokens"] else ""
    output.print_pairs(
        {
            "Slots": f"{figures['slots']:,} of rank {figures['max_lora_rank']} take "
            f"{figures['slots_gib']:,.2f} GiB, at {figures['slot_mib']:,.1f} MiB each",
            "KV cache": f"{figures['kv_tokens']:,} tokens, in {figures['kv_gib']:,.2f} GiB",
            "Starts": f"yes: it holds {needs}"
            if figures["starts"]
            else f"no: it cannot hold {needs}. {mend}",
            "Most slots that start": f"{figures['max_slots']:,}",
        }
    )
