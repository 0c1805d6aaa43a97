"""Putting an estimated profile together."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from loratwin.core.errors import InputError
from loratwin.core.estimate import accuracy, gpu_memory
from loratwin.core.estimate.constants import Constants, shipped_constants
from loratwin.core.estimate.costs import draft_token_ms, load_costs, step_costs
from loratwin.core.estimate.gpus import find_gpu
from loratwin.core.estimate.layer_groups import kv_layout
from loratwin.core.estimate.lora_modules import adapter_modules
from loratwin.core.estimate.model_files import ModelSource, find_model
from loratwin.core.estimate.server import OPTION_NAMES, Options, Server
from loratwin.core.profile import EngineSettings, Profile
from loratwin.core.profile.schema import EstimateBasis
from loratwin.core.profile.speculation import Plain, Speculation
from loratwin.core.profile.versions import caches_prefixes_by_default
from loratwin.core.storage.files import first_problem


def estimate_profile(
    gpu_type: str | Path,
    model: ModelSource,
    *,
    tensor_parallel: int = 1,
    quantization: str | None = None,
    kv_dtype: str | None = None,
    vllm_version: str | None = None,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    max_model_len: int | None = None,
    gpu_memory_utilization: float | None = None,
    async_scheduling: bool | None = None,
    enforce_eager: bool = False,
    dtype: str | None = None,
    lora_target_modules: Sequence[str] = (),
    fully_sharded_loras: bool = False,
    specialize_active_lora: bool = False,
    state_dtype: str | None = None,
    language_model_only: bool = False,
    draft_model: ModelSource | None = None,
    draft_tokens: int | None = None,
    tokens_per_step: float | None = None,
) -> Profile:
    """A profile of `model` on `gpu_type`, without measuring. None is vLLM's default.

    `draft_model` is a draft's config, `"ngram"` or `"mtp"`.
    """
    given = locals()
    options = Options(**{name: given[name] for name in OPTION_NAMES})
    server = Server(find_gpu(gpu_type), find_model(model), options)
    if server.refusal:
        raise InputError(f"vLLM would not start: {server.refusal}")
    return profile_of(server, shipped_constants())


def profile_of(server: Server, constants: Constants) -> Profile:
    gpu, shape = server.gpu, server.model.shape
    try:
        step, physics = step_costs(server, constants)
        return Profile(
            name=_name(server),
            origin="Estimated by loratwin from the GPU's data sheet and the model's shape.",
            device=f"{server.gpus} × {gpu.label}" if server.gpus > 1 else gpu.label,
            device_memory_gib=gpu.memory_gib,
            model=shape,
            engine=_engine(server),
            server_args=server.args,
            memory=gpu_memory.memory_model(server),
            step=step,
            load=load_costs(server, constants),
            physics=physics,
            speculation=_speculation(server, constants),
            estimate=_basis(server, constants),
        )
    except ValidationError as error:
        raise InputError(
            f"{shape.name} on {gpu.name} is beyond what a profile can hold "
            f"({first_problem(error)}). Check the sizes in its config.json."
        ) from error


def _engine(server: Server) -> EngineSettings:
    options, version, is_async = server.options, server.release, server.options.async_scheduling
    return EngineSettings(
        vllm_version=server.vllm_version,
        block_tokens=kv_layout(server).block_tokens,
        max_batched_tokens=server.limits.batched_tokens,
        max_sequences=server.limits.sequences,
        max_model_len=server.max_model_len,
        graph_tokens=server.graph_tokens,
        async_scheduling=server.has_async_by_default if is_async is None else is_async,
        reserve_whole_sequence=version >= (0, 19),
        prefix_caching=caches_prefixes_by_default(server.vllm_version, bool(server.states)),
        specialize_active_lora=options.specialize_active_lora,
        skips_lora_without_adapters=version >= (0, 12) or options.enforce_eager,
    )


def _speculation(server: Server, constants: Constants) -> Speculation | None:
    if server.drafting is None:
        return None
    plain = server.without_speculation
    (step, physics), engine = step_costs(plain, constants), _engine(plain)
    return Speculation(
        method=server.drafting.method,
        draft_tokens=server.draft_tokens,
        tokens_per_step=server.options.tokens_per_step,
        draft_token_ms=draft_token_ms(server, constants),
        plain=Plain(
            step=step,
            physics=physics,
            memory=gpu_memory.memory_model(plain),
            **engine.model_dump(include={"block_tokens", "graph_tokens", "async_scheduling"}),
        ),
    )


def _name(server: Server) -> str:
    model = PurePosixPath(server.model.shape.name).name.removesuffix(".json").lower()
    gpus = f"{server.gpus}x" if server.gpus > 1 else ""
    return re.sub(r"[^a-z0-9._]+", "-", f"estimated-{gpus}{server.gpu.name.lower()}-{model}").strip(
        "-."
    )


def _basis(server: Server, constants: Constants) -> EstimateBasis:
    doubt = gpu_memory.doubt(server)
    return EstimateBasis(
        gpu_type=server.gpu.name,
        has_experts=server.model.has_experts,
        weight_type=server.weights.name,
        **accuracy.evidence(server, constants.errors),
        needs_checkpoint=not (server.weights == server.stored_weights or server.quantizes_at_start),
        weights_gib=gpu_memory.weight_bytes(server) / gpu_memory.GIB,
        kv_bytes_per_token=kv_layout(server).bytes_per_token,
        less_kv_gib=doubt.less_gib,
        more_kv_gib=doubt.more_gib,
        pinned_bytes_per_rank=gpu_memory.pinned_bytes_per_rank(
            gpu_memory.adapter_linears(server), server.value_bytes, server.gpus
        ),
        has_lora=server.has_lora,
        longest_model_len=server.model.max_model_len,
        adapter_modules=adapter_modules(
            server.model,
            gpu_memory.takes_embeddings(server),
            server.release >= (0, 12) or server.is_before_model,
        ),
    )
