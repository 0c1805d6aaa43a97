"""A model's layers, recognised by the structure of its `config.json` and not by its name."""

import re
from collections import Counter
from typing import Any

from loratwin.core.errors import InputError
from loratwin.core.estimate.architecture import Architecture, Attention, Latent, Mlp, State
from loratwin.core.estimate.config_keys import (
    STATE_KEYS,
    not_understood,
    require_understood,
    text_side,
)
from loratwin.core.profile import Setup
from loratwin.core.profile.shapes import EXPERTS_KEYS, config_size, decoder_shape

# What each way of listing the layers calls their kinds.
_KINDS = {
    "full": "full_attention attention deepseek_sparse_attention indexed_attention * 0 G",
    "window": "sliding_attention chunked_attention 1 L",
    "state": "linear_attention mamba M",
    "mlp": "mlp -",
    "experts": "moe E",
}
_KIND_OF = {word: kind for kind, words in _KINDS.items() for word in words.split()}
_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern", "hybrid_layer_pattern")
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_act", "activation_function")
_MOST_PATCHES = 65536  # in an image of Qwen's
_UNGATED = re.compile(r"gelu.*|relu.*|xielu")


def read_architecture(config: dict[str, Any], name: str) -> Architecture:
    """Of a multimodal model, the text side, with the weights of the other towers."""
    text = text_side(config)
    require_understood(config, text, name)
    reader, family = _Reader(text, name), text["model_type"]
    longest, rotary_positions = _positions(text, family, name, "text_config" in config)
    encoders = [config.get(key) for key in ("vision_config", "audio_config")]
    towers = [_tower(each, name) for each in encoders if isinstance(each, dict)]
    attention = reader.attention()
    rotated = attention[0].latent.rotated_size if attention[0].latent else reader.shape.head_size
    return Architecture(
        reader.shape,
        family,
        attention,
        reader.mlps(),
        reader.states(),
        longest,
        rotary_positions * rotated,
        sum(weights for weights, _ in towers),
        max((activations for _, activations in towers), default=0),
        bool(reader.count("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")),
        vocabulary_tables=2 - reader.shape.tied_embeddings,
    )


def architecture_of(setup: Setup) -> Architecture:
    """Of a model that was measured."""
    if setup.model_json is None:
        return Architecture.dense(setup.model)
    return read_architecture(setup.model_json, setup.model.name)


class _Reader:
    def __init__(self, text: dict[str, Any], name: str) -> None:
        self._text, self._name = text, name
        self.shape = decoder_shape(text, name).model_copy(update={"dtype_bytes": 2})
        self._window = self.count("sliding_window", "attention_chunk_size")
        self._window *= bool(text["use_sliding_window"]) or "sliding_attention" in self._listed()
        self._layers = self._layers_by_kind()

    def size(self, *keys: str, default: int | None = None) -> int:
        return config_size(self._text, self._name, *keys, default=default)

    def count(self, *keys: str, default: int = 0) -> int:
        return config_size(self._text, self._name, *keys, default=default, least=0)

    def attention(self) -> tuple[Attention, ...]:
        shape, size, text = self.shape, self.size, self._text
        is_gated = bool(text.get("attn_output_gate", "linear_num_key_heads" in text))
        windowed = self._layers["window"] * (self._window > 0)
        full_size = size("global_head_dim", default=shape.head_size)
        window_size = size("swa_head_dim", default=shape.head_size)
        full = Attention(
            self._layers["full"] + self._layers["window"] - windowed,
            shape.heads,
            size("num_global_key_value_heads", default=shape.kv_heads),
            full_size,
            size("v_head_dim", default=full_size),
            is_gated=is_gated,
        )
        sliding = Attention(
            windowed,
            size("swa_num_attention_heads", default=shape.heads),
            size("swa_num_key_value_heads", default=shape.kv_heads),
            window_size,
            size("swa_v_head_dim", "v_head_dim", default=window_size),
            self._window,
            is_gated,
        )
        if not full.layers + windowed:
            raise not_understood(self._name, "a stack without any attention")
        if latent := self._latent(full.layers):
            if windowed:
                raise not_understood(self._name, "sliding_window with latent attention")
            head_size = size("qk_nope_head_dim") + latent.rotated_size
            full = full._replace(kv_heads=1, head_size=head_size, latent=latent)
        return tuple(group for group in (full, sliding) if group.layers)

    def states(self) -> tuple[State, ...]:
        size, text = self.size, self._text
        if not self._layers["state"]:
            if stray := next(filter(text.get, STATE_KEYS.split()), None):
                raise not_understood(self._name, f"{stray} but no list of its recurrent layers")
            return ()
        state = State(
            self._layers["state"],
            size("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads"),
            size("linear_value_head_dim", "mamba_head_dim", "mamba_d_head"),
            size("linear_num_key_heads", "n_groups", "mamba_n_groups"),
            size("linear_key_head_dim", "ssm_state_size", "mamba_d_state"),
            size("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv"),
            is_mamba="linear_num_key_heads" not in text,
            is_float32="float32"
            in (text.get("mamba_ssm_dtype"), text.get("mamba_ssm_cache_dtype")),
            is_fused=text["model_type"] == "qwen3_next",
        )
        return (state,)

    def mlps(self) -> tuple[Mlp, ...]:
        size, count, text = self.size, self.count, self._text
        layers, wide, family = self.shape.layers, self.shape.intermediate_size, text["model_type"]
        activation = str(next(filter(None, map(text.get, _ACTIVATION_KEYS)), "silu"))
        is_gated = family.startswith("gemma") or not _UNGATED.fullmatch(activation)
        experts, apart = count(*EXPERTS_KEYS), self._layers["mlp"] + self._layers["experts"]
        if experts < 2:
            return (Mlp(apart or layers, wide, is_gated=is_gated),)
        per_token = size("num_experts_per_tok", "experts_per_token", "top_k_experts")
        if per_token > experts or experts > 2**14:
            raise InputError(
                f"{self._name} sends a token to {per_token:,} of {experts:,} experts. "
                "Mend its config.json."
            )
        expert_size = size("moe_intermediate_size", default=wide)
        sparse = self._layers["experts"] if apart else self._sparse_layers()
        shared_size = count(
            *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
            *("shared_intermediate_size", "share_expert_dim"),
        ) or expert_size * count("n_shared_experts", "num_shared_experts")
        dense_size = size("intermediate_size_mlp", "dense_intermediate_size", default=wide)
        groups = (
            Mlp(
                sparse,
                expert_size,
                "experts",
                experts,
                per_token,
                latent_size=count("moe_latent_size"),
            ),
            Mlp(sparse, shared_size + wide * (family == "gemma4"), "shared_experts"),
            Mlp((apart or layers) - sparse, dense_size),
        )
        return tuple(
            each._replace(is_gated=is_gated) for each in groups if each.layers and each.size
        )

    def _listed(self) -> list[str]:
        """A pattern of windows may be a few letters, which repeat."""
        layers, pattern = self.shape.layers, self._text.get("sliding_window_pattern")
        listed = next(filter(None, map(self._text.get, _LISTS)), None)
        listed = listed or (pattern * layers if isinstance(pattern, str) else ())
        return list(map(str, listed[:layers])) if isinstance(listed, list | str) else []

    def _layers_by_kind(self) -> Counter[str]:
        layers, text = self.shape.layers, self._text
        if listed := self._listed():
            if odd := next((word for word in listed if word not in _KIND_OF), None):
                raise not_understood(self._name, f"layers of the type {odd[:40]!r}")
            return Counter(map(_KIND_OF.__getitem__, listed))
        other, full = "window", self.count("max_window_layers") * ("max_window_layers" in text)
        if "full_attention_interval" in text:
            other, full = "state", layers // self.size("full_attention_interval")
        elif "sliding_window_pattern" in text:
            full = layers // self.size("sliding_window_pattern")
        full = min(full, layers)
        return Counter({"full": full, other: layers - full})

    def _latent(self, layers: int) -> Latent | None:
        size, count, kinds = self.size, self.count, self._text.get("indexer_types")
        if not count("kv_lora_rank"):
            if count("index_topk"):
                raise not_understood(self._name, "index_topk without latent attention")
            return None
        latent = Latent(count("q_lora_rank"), size("kv_lora_rank"), size("qk_rope_head_dim"))
        if not count("index_topk"):
            return latent
        return latent._replace(
            index_layers=kinds.count("full") if isinstance(kinds, list) else layers,
            index_heads=size("index_n_heads"),
            index_size=size("index_head_dim"),
            top_tokens=size("index_topk"),
        )

    def _sparse_layers(self) -> int:
        layers, text = self.shape.layers, self._text
        for key in ("mlp_layer_types", "moe_layer_freq"):
            if isinstance(listed := text.get(key), list):
                return sum(kind in ("sparse", 1) for kind in listed[:layers])
        dense = self.count("first_k_dense_replace", "num_dense_layers")
        if isinstance(listed := text.get("mlp_only_layers"), list):
            dense += len(listed)
        keys = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq")
        return max(0, layers // self.size(*keys, default=1) - dense)


def _positions(
    text: dict[str, Any], family: str, name: str, is_multimodal: bool
) -> tuple[int | None, int]:
    """The longest `max_model_len` that vLLM allows, and the rows of its table of positions."""
    positions = config_size(
        text, name, "max_position_embeddings", "n_positions", default=0, least=0
    )
    scaling = text.get("rope_scaling") or text.get("rope_parameters")
    scaling = scaling if isinstance(scaling, dict) else {}
    kind, factor = scaling.get("rope_type") or scaling.get("type"), scaling.get("factor", 1)
    if not (isinstance(factor, int | float) and 0 < factor <= 2**16):
        raise InputError(f"{name}: the rope factor is {factor}. Give a number in its config.json.")
    if family == "gemma3":  # its multimodal sizes stretch the table eightfold, but not the limit
        return positions, positions * (1 + (8 if is_multimodal else 1))
    if kind == "yarn":
        key = "original_max_position_embeddings"
        positions = config_size(scaling, name, key, default=positions, least=0)
    if kind in ("yarn", "linear", "dynamic"):
        positions = int(positions * factor)
    return min(positions, 2**30) or None, positions


def _tower(tower: dict[str, Any], name: str) -> tuple[int, int]:
    """Its weights, and its activations if it takes images of any size by merging patches."""
    hidden = config_size(
        tower, name, "embed_dim", "hidden_size", "vt_hidden_size", default=0, least=0
    )
    wide = config_size(
        tower, name, "intermediate_size", "vt_intermediate_size", default=4 * hidden, least=0
    )
    layers = config_size(
        tower, name, "num_hidden_layers", "depth", "vt_num_hidden_layers", default=0, least=0
    )
    is_gated = tower.get("model_type") in ("pixtral", "qwen2_5_vl", "gemma4_vision")
    weights = layers * hidden * (4 * hidden + (2 + is_gated) * wide)
    if not (merged_into := config_size(tower, name, "out_hidden_size", default=0, least=0)):
        return weights, 0
    return weights + 4 * hidden * (4 * hidden + merged_into), _MOST_PATCHES * 2 * (
        wide + 2 * hidden
    )
