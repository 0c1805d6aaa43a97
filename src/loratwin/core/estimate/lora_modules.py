"""What vLLM does with each tensor of an adapter: it applies it, ignores it, or refuses to load."""

import re
from collections.abc import Collection, Mapping, Sequence

from loratwin.core.estimate.architecture import Architecture
from loratwin.core.estimate.server import EMBEDDING_MODULES, PACKED_MODULES
from loratwin.core.profile import Profile
from loratwin.core.profile.versions import release_or_newest

EMBEDDINGS_FLAG = "--enable-lora-embedding-modules"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.(?:lora_([AB])\.weight|lora_embedding_[AB])")
_SKIPPED = re.compile(r".*(base_layer.*|\.(score|classifier)\.(weight|bias))")
_IN_A_LAYER = re.compile(r"(?:(?:model|language_model|backbone)\.){1,3}layers\.(\d+)\..+")
_TOWERS = re.compile(r"(.*\.)?(vis(ual|ion)|audio|multi_modal)\w*\..*")
# vLLM pads a smaller matrix without a word. Under this size, it is no other model's.
_LEAST_WIDTH = 64


def module_of(tensor: str) -> str:
    """As `--lora-target-modules` names it, before any packing."""
    path = found[1] if (found := _TENSOR.fullmatch(tensor)) else tensor
    return "experts" if ".experts" in path else path.rpartition(".")[2]


def why_refused(profile: Profile, tensors: Mapping[str, Sequence[int]]) -> str:
    """Empty if vLLM loads these tensors, given by name and shape, and they fit the model."""
    accepted, shape = accepted_modules(profile), profile.model
    for name, size in tensors.items():
        found, module = _TENSOR.fullmatch(name), module_of(name)
        if _SKIPPED.fullmatch(name) or _TOWERS.fullmatch(name):
            continue
        if not found or module not in accepted:
            return f"the tensor {name[:120]!r}, which vLLM refuses for {shape.name}"
        if (layer := _IN_A_LAYER.fullmatch(found[1])) and int(layer[1]) >= shape.layers:
            return f"layer {int(layer[1])}, and {shape.name} has {shape.layers} layers"
        # These sides are as wide as the model in every family.
        side = (module, found[2])
        if len(size) == 2 and side in (("q_proj", "A"), ("up_proj", "A"), ("o_proj", "B")):
            width = size[found[2] == "A"]
            if _LEAST_WIDTH <= width != shape.hidden_size:
                return f"a width of {width:,}, and {shape.name} has {shape.hidden_size:,}"
    return ""


def modules_in(tensors: Collection[str]) -> frozenset[str]:
    """Those whose tensors are at a path that the decoder has."""
    paths = {name: found[1] for name in tensors if (found := _TENSOR.fullmatch(name))}
    return frozenset(
        module_of(name)
        for name, path in paths.items()
        if _IN_A_LAYER.fullmatch(path) or module_of(name) in EMBEDDING_MODULES
    )


def accepted_modules(profile: Profile) -> Collection[str]:
    """A measured profile does not know its family, so it takes any family's."""
    return (profile.estimate and profile.estimate.adapter_modules) or (*PACKED_MODULES, "gate")


def adapter_modules(
    model: Architecture, has_embeddings: bool, has_experts: bool
) -> tuple[str, ...]:
    names = dict.fromkeys(name for linear in model.linears() for name in linear.stored_names)
    routed = ("gate", "router", "shared_expert_gate", *["experts"] * has_experts)
    return (*names, *routed * model.has_experts, *EMBEDDING_MODULES * has_embeddings)


def ignored_modules(profile: Profile, modules: Collection[str]) -> set[str]:
    """Those that `--lora-target-modules` leaves without slots."""
    words = " ".join(profile.server_args).partition("--lora-target-modules ")[2].partition(" --")[0]
    chosen = {PACKED_MODULES.get(name, name) for name in words.split()}
    return {name for name in modules if chosen and PACKED_MODULES.get(name, name) not in chosen}


def lacks_embedding_slots(profile: Profile, modules: Collection[str]) -> bool:
    """From 0.35, vLLM ignores an adapter's embeddings and head unless it is told otherwise."""
    is_told = {EMBEDDINGS_FLAG, "--lora-target-modules"} & set(profile.server_args)
    is_needed = not is_told and not set(modules).isdisjoint(EMBEDDING_MODULES)
    return is_needed and release_or_newest(profile.engine.vllm_version) >= (0, 35)


def with_slots_for(profile: Profile, modules: Collection[str]) -> Profile:
    """With the flag and the memory that adapters of these modules need."""
    if not lacks_embedding_slots(profile, modules):
        return profile
    shape, memory = profile.model, profile.memory
    values = shape.vocab_size * (1 + 1 / profile.gpus_per_server) + 2 * shape.hidden_size
    tokens = (
        memory.kv_tokens_per_slot_rank + values * shape.dtype_bytes / profile.kv_bytes_per_token
    )
    changed = profile.with_changes(memory={"kv_tokens_per_slot_rank": tokens})
    return changed.model_copy(update={"server_args": (*profile.server_args, EMBEDDINGS_FLAG)})
