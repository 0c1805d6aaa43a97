"""Which keys of a model's `config.json` are understood, and what those that are left out mean."""

import re
from typing import Any

from loratwin.core.errors import InputError

_TIED = {"tie_word_embeddings": True}
# Published configs leave out the values that the family's own code defaults to.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("cohere", "cohere2", "gemma4", "gpt2", "gpt_bigcode"), _TIED),
    "starcoder2": _TIED | {"hidden_act": "gelu"},
    "gemma": _TIED | {"head_dim": 256},
    "gemma2": _TIED | {"head_dim": 256, "sliding_window_pattern": 2},
    "gemma3": _TIED
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208}
    | {"max_position_embeddings": 131072, "sliding_window_pattern": 6},
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama4": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "qwen3_next": {"mtp_num_hidden_layers": 1},
    **{family: {"hidden_act": "gelu"} for family in ("phi", "bloom", "openai-gpt")},
    "falcon": _TIED | {"hidden_act": "gelu"},
}
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Eagle", "Eagle3")
# A key that looks like the size or the layout of some part must be one that is understood.
_OF_A_PART = re.compile(
    r"(n|num|d)_.+|.*_(dims?|sizes?|heads?|layers?|rank|experts?|configs?|pattern|ratios?|types?"
    r"|layer_ids|indices|freq|topk|top_k|mult|kernel|period|interval|every|step|window|groups"
    r"|state)|.*(mamba|ssm_|conv_|cross_att|kv_shar|_per_layer_|kv_channels).*|is_encoder_decoder"
)
_READ = """hidden_size n_embd n_embed num_attention_heads n_head num_hidden_layers n_layer
num_layers intermediate_size ffn_dim ffn_hidden_size n_inner num_key_value_heads num_kv_heads
head_dim attention_head_dim vocab_size draft_vocab_size n_positions n_ctx v_head_dim
layer_types layers_block_type hybrid_override_pattern hybrid_layer_pattern full_attention_interval
sliding_window sliding_window_size attention_chunk_size sliding_window_pattern max_window_layers
num_global_key_value_heads global_head_dim swa_num_attention_heads swa_num_key_value_heads
swa_head_dim swa_v_head_dim kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim
index_topk index_n_heads index_head_dim indexer_types index_topk_freq
num_local_experts num_experts n_routed_experts num_experts_per_tok experts_per_token top_k_experts
moe_intermediate_size moe_latent_size mlp_only_layers mlp_layer_types moe_layer_freq moe_layers
decoder_sparse_step interleave_moe_layer_step num_dense_layers n_shared_experts num_shared_experts
shared_expert_intermediate_size moe_shared_expert_intermediate_size shared_intermediate_size
share_expert_dim intermediate_size_mlp dense_intermediate_size
num_nextn_predict_layers mtp_num_hidden_layers num_mtp_modules"""
STATE_KEYS = """linear_num_value_heads linear_value_head_dim linear_num_key_heads
linear_key_head_dim linear_conv_kernel_dim mamba_num_heads mamba_n_heads mamba_head_dim mamba_d_head
n_groups mamba_n_groups ssm_state_size mamba_d_state conv_kernel mamba_d_conv mamba_expand"""
_UNDERSTOOD = frozenset(f"{_READ} {STATE_KEYS}".split())
# These change neither weights, cache nor work by much, or are not of the model at all.
_HARMLESS = re.compile(
    r"num_(beam.*|return_sequences|logits_to_keep|labels|query_groups|key_value_groups)|n_group"
    r"|.*(rope|rotary|token_|ngram_size|chunk_size|time_step|_plan|quant|compression_|mtp_).*"
    r"|(vision|audio|text|generation)_config|(org|base|ori|original|unpadded)_vocab_size|ep_size"
    r"|vocab_size_per_layer_input"
    r"|(vision|image|video|mm|audio)_.*|head_size|_.*|num_expert_group"
)


def text_side(config: dict[str, Any]) -> dict[str, Any]:
    """The decoder's keys, with its family's defaults. `model_type` is the family."""
    inner = config.get("text_config")
    text = dict(inner) if isinstance(inner, dict) else dict(config)
    family = str(text.get("model_type") or config.get("model_type")).removesuffix("_text")
    if "tie_word_embeddings" in config:
        text.setdefault("tie_word_embeddings", config["tie_word_embeddings"])
    given = {key: value for key, value in text.items() if value is not None}
    if isinstance(kinds := given.get("layers_block_type"), list):
        given.setdefault("num_hidden_layers", len(kinds))
    defaults = _DEFAULTS.get(family, {}) | {"use_sliding_window": not family.startswith("qwen")}
    return defaults | given | {"model_type": family}


def require_understood(config: dict[str, Any], text: dict[str, Any], name: str) -> None:
    """Words and fractions are activations, scales and the like. A part has counts or lists."""
    classes = config.get("architectures")
    its_class = str(classes[0])[:80] if classes and isinstance(classes, list) else ""
    if its_class and not its_class.endswith(_GENERATORS):
        raise InputError(f"{name} ({its_class}) is not a text generator. Give a decoder.")
    for key, value in text.items():
        is_part = bool(value) and isinstance(value, int | list | dict)
        is_part &= value is not True or key == "is_encoder_decoder"
        is_known = key in _UNDERSTOOD or _HARMLESS.fullmatch(str(key))
        if is_part and _OF_A_PART.fullmatch(str(key)) and not is_known:
            raise not_understood(name, str(key))


def not_understood(name: str, part: str) -> InputError:
    return InputError(
        f"{name} has {part[:80]}, a part that loratwin does not understand. Choose another model, "
        "or remove that from its config.json if vLLM ignores it."
    )
