"""Serving another model, or another context length, than the one in a profile."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from loratwin.core.errors import InputError, require_whole
from loratwin.core.estimate.built_in import built_in
from loratwin.core.estimate.config_keys import text_side
from loratwin.core.estimate.lora_modules import with_slots_for
from loratwin.core.estimate.model_files import find_model_here
from loratwin.core.estimate.quantization import UNQUANTIZED, stored_type
from loratwin.core.estimate.read_config import architecture_of
from loratwin.core.estimate.serve_line import ServeLine, stated_settings
from loratwin.core.estimate.server import (
    EMBEDDING_MODULES,
    Options,
    default_limits,
    default_utilisation,
)
from loratwin.core.profile import Profile
from loratwin.core.profile.observed_cache import FIXED_CACHE_FLAGS, with_kv_tokens
from loratwin.core.profile.shapes import decoder_shape, has_experts
from loratwin.core.profile.versions import (
    caches_prefixes_by_default,
    has_async_by_default,
    release_or_newest,
)
from loratwin.core.workload.requests import MAX_TOKENS

# Fine-tunes add tokens, so the vocabulary may differ.
_SIZES = ("layers", "hidden_size", "intermediate_size", "heads", "kv_heads", "head_size")
_SCHEDULER_KEYS = {"max_num_seqs": "max_sequences", "max_num_batched_tokens": "max_batched_tokens"}
_USUAL_SETTINGS = {"dtype": "auto", "kv_dtype": "auto", "state_dtype": "auto"}
# These settings change no cost, so a stored profile takes them too.
OF_ANY_PROFILE = ("max_model_len", "tokens_per_step")


def as_served(profile: Profile, model: str | None, max_model_len: int | None) -> Profile:
    """Profiling needs only a model's shape and a short context. Serving may need others."""
    if model is not None:
        if not model.strip() or model.startswith("-"):
            raise InputError(
                f"--model is {model!r}. Give what `vllm serve` takes: an id or a path."
            )
        entry = None if Path(model).exists() else built_in(model)
        profile = profile.with_changes(model={"name": entry[0] if entry else model})
    if max_model_len is None:
        return profile
    require_whole("--max-model-len", max_model_len, 2, MAX_TOKENS)
    longest = profile.estimate.longest_model_len if profile.estimate else None
    if longest and max_model_len > longest:
        raise InputError(
            f"--max-model-len is {max_model_len:,}, over the model's max_position_embeddings. "
            f"Give at most {longest:,}."
        )
    server_args = (*profile.server_args, "--max-model-len", str(max_model_len))
    profile = profile.with_changes(engine={"max_model_len": max_model_len})
    return profile.model_copy(update={"server_args": server_args})


def with_settings(profile: Profile, settings: Mapping[str, Any], is_line: bool) -> Profile:
    """A stored profile under the settings of a server. Those that change its costs must agree.

    What a whole `vllm serve` line leaves out is vLLM's default, and not the profile's.
    """
    engine, version = profile.engine, release_or_newest(profile.engine.vllm_version)
    defaults = vars(Options()) | _USUAL_SETTINGS
    defaults["gpu_memory_utilization"] = default_utilisation(version)
    drafts_ngrams = profile.speculation is not None and profile.speculation.method == "ngram"
    defaults["async_scheduling"] = has_async_by_default(engine.vllm_version, drafts_ngrams)
    own = defaults | stated_settings(profile.server_args)
    own |= {"async_scheduling": engine.async_scheduling, "vllm_version": engine.vllm_version}
    asked = (defaults | {"vllm_version": engine.vllm_version} if is_line else own) | dict(settings)
    for name in own.keys() - {*_SCHEDULER_KEYS, *OF_ANY_PROFILE}:
        if _spelled(asked[name]) != _spelled(own[name]):
            raise InputError(
                f"{profile.name} has --{name.replace('_', '-')} {_spelled(own[name])}, and this "
                f"server {_spelled(asked[name])}. That cannot change a stored profile: make them "
                "agree, or give --gpu-type and --model in its place."
            )
    Options(
        **{name: settings[name] for name in settings if name in _SCHEDULER_KEYS}
    )  # which checks their ranges
    limits = {key: settings[name] for name, key in _SCHEDULER_KEYS.items() if name in settings}
    if is_line:
        usual = default_limits(
            version, profile.device, profile.device_memory_gib, engine.max_model_len
        )
        limits = dict(zip(("max_batched_tokens", "max_sequences"), usual, strict=True)) | limits
        limits["max_sequences"] = min(limits["max_sequences"], limits["max_batched_tokens"])
        profile = profile.with_prefix_caching(
            caches_prefixes_by_default(engine.vllm_version, profile.memory.has_state)
        )
    if is_line and "max_model_len" not in settings:
        entry = built_in(profile.model.name) or ("", {})
        longest = profile.estimate and profile.estimate.longest_model_len
        profile = as_served(profile, None, longest or entry[1].get("max_position_embeddings"))
    return profile.with_changes(engine=limits)


def with_line(profile: Profile, line: ServeLine) -> Profile:
    """With those of a line's flags that any profile can follow."""
    engine, own_tokens = dict(line.engine), profile.engine.block_tokens
    if profile.memory.has_state and "block_tokens" in engine:  # a block must still hold a state
        engine["block_tokens"] = own_tokens + -own_tokens % engine["block_tokens"]
    profile = profile.with_changes(engine=engine).with_prefix_caching(line.prefix_caching)
    own = stated_settings(profile.server_args) if line.speculative_config else {}
    if own and all(own[name] == line.settings[name] for name in ("draft_model", "draft_tokens")):
        words = [*profile.server_args]  # the line's own has keys on which the acceptance depends
        words[words.index("--speculative-config") + 1] = str(line.speculative_config)
        profile = profile.model_copy(update={"server_args": tuple(words)})
    profile = with_slots_for(profile, EMBEDDING_MODULES * line.has_embedding_slots)
    if size := line.kv_blocks or line.kv_cache_bytes:
        flag = FIXED_CACHE_FLAGS[bool(line.kv_blocks)]
        tokens = size * (
            profile.tokens_per_block if line.kv_blocks else 1 / profile.kv_bytes_per_token
        )
        fixed = profile.model_copy(update={"server_args": (*profile.server_args, flag, str(size))})
        return with_kv_tokens(fixed, [(0, None, tokens)])
    return profile


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(sorted(Options(lora_target_modules=value).modules)) or "unset"
    text = (
        {None: "unset", True: "on", False: "off"}[value]
        if value is None or isinstance(value, bool)
        else str(value)
    )
    return "auto" if text in ("bfloat16", "float16", "half") else text.removeprefix("v")


def check_same_model(profile: Profile, model: str) -> list[str]:
    """Refuse a model of another shape. If only its name is known, and differs, give a warning."""
    differences = _differences(profile, model)
    if differences:
        raise InputError(
            f"{model} is not of the shape that {profile.name} describes: {differences[0]}. "
            "Give --gpu-type in place of --profile, to estimate its own costs."
        )
    if differences is not None:
        return _other_weights(profile, model)
    if names_are_alike(model, profile.model.name):
        return []
    return [
        f"{profile.name} has the costs of {profile.model.name}, and the shape of {model} was not "
        "checked. If it differs, give --gpu-type in place of --profile."
    ]


def names_are_alike(name: str, other: str) -> bool:
    """Owners, folders and endings such as -Instruct differ between copies of one model."""
    first, second = (re.sub(r"[\W_]", "", PurePosixPath(n).name.lower()) for n in (name, other))
    return first in second or second in first


def _other_weights(profile: Profile, model: str) -> list[str]:
    """A measured profile does not say how its weights were stored, so this cannot refuse."""
    files = find_model_here(model)
    try:
        kind = stored_type(files.config if files else {}, model).name
    except InputError:
        kind = "quantised"
    if kind in (UNQUANTIZED.name, profile.estimate and profile.estimate.weight_type):
        return []
    if profile.estimate:
        raise InputError(
            f"{model} has {kind} weights, and {profile.name} is for "
            f"{profile.estimate.weight_type}. Give --gpu-type in place of --profile."
        )
    return [
        f"{model} has {kind} weights. Unless {profile.name} was measured with such weights, its "
        "costs and memory do not apply: give --gpu-type in place of --profile."
    ]


def _differences(profile: Profile, model: str) -> list[str] | None:
    """None if there is no config to read here: the path may be the server's."""
    try:
        files = find_model_here(model)
        if files is None:
            return None
        text = text_side(files.config)
        shape = decoder_shape(text, model)
    except InputError:
        return None
    differences = [
        f"{size} is {getattr(shape, size):,}, not {getattr(profile.model, size):,}"
        for size in _SIZES
        if getattr(shape, size) != getattr(profile.model, size)
    ]
    own = profile.estimate.has_experts if profile.estimate else architecture_of(profile).has_experts
    if has_experts(text) != own:
        differences.append("only one of the two is a mixture of experts")
    return differences
