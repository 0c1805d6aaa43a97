"""The shapes of common models, so that they need neither a file nor the network.

Each config is whole enough for vLLM to start with dummy weights, which profiling does.
"""

from typing import Any

_CLASSES = {
    "llama": "Llama", "mistral": "Mistral", "mixtral": "Mixtral", "qwen2": "Qwen2",
    "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "gemma2": "Gemma2", "phi3": "Phi3",
    "granite": "Granite", "gpt_oss": "GptOss", "qwen3_5_text": "Qwen3_5",
}  # fmt: skip


def _config(
    family: str, sizes: str, vocabulary: int, positions: int, **more: Any
) -> dict[str, Any]:
    """`sizes` are the layers, hidden size, intermediate size, heads and KV heads."""
    layers, hidden, intermediate, heads, kv_heads = map(int, sizes.split())
    return {
        "architectures": [f"{_CLASSES[family]}ForCausalLM"],
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "max_position_embeddings": positions,
        "torch_dtype": "bfloat16",
        "hidden_act": "gelu_pytorch_tanh" if family == "gemma2" else "silu",
    } | more


def _llama(sizes: str, **more: Any) -> dict[str, Any]:
    return _config("llama", sizes, 128256, 131072, **more)


def _qwen2(sizes: str, is_small: bool = False) -> dict[str, Any]:
    return _config("qwen2", sizes, 151936 if is_small else 152064, 32768) | {
        "tie_word_embeddings": is_small,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }


def _qwen3(sizes: str, family: str = "qwen3", **more: Any) -> dict[str, Any]:
    return _config(family, sizes, 151936, 40960, head_dim=128, **more)


def _qwen3_moe(sizes: str, expert_size: int) -> dict[str, Any]:
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert_size}
    return _qwen3(sizes, "qwen3_moe", **experts)


def _qwen3_5(sizes: str, state_heads: int, tower: str, **more: Any) -> dict[str, Any]:
    """`tower` are the vision encoder's layers, and its hidden, intermediate and output sizes."""
    names = ("depth", "hidden_size", "intermediate_size", "out_hidden_size")
    return _config("qwen3_5_text", sizes, 248320, 262144, head_dim=256, **more) | {
        "full_attention_interval": 4,
        "linear_num_value_heads": state_heads,
        "linear_num_key_heads": 16,
        "linear_value_head_dim": 128,
        "linear_key_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "vision_config": dict(zip(names, map(int, tower.split()), strict=True)),
    }


def _gemma2(sizes: str, head_size: int) -> dict[str, Any]:
    more = {"head_dim": head_size, "sliding_window": 4096, "tie_word_embeddings": True}
    return _config("gemma2", sizes, 256000, 8192, **more)


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    return _config("gpt_oss", f"{layers} 2880 2880 64 8", 201088, 131072) | {
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    }


_TIED: dict[str, Any] = {"tie_word_embeddings": True}
# Each name's Hub id, which a plan's servers get, and its config.
BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma-2-9b": ("google/gemma-2-9b-it", _gemma2("42 3584 14336 16 8", 256)),
    "gemma-2-27b": ("google/gemma-2-27b-it", _gemma2("46 4608 36864 32 16", 128)),
    "gpt-oss-20b": ("openai/gpt-oss-20b", _gpt_oss(24, 32)),
    "gpt-oss-120b": ("openai/gpt-oss-120b", _gpt_oss(36, 128)),
    "granite-3.3-8b": (
        "ibm-granite/granite-3.3-8b-instruct",
        _config("granite", "40 4096 12800 32 8", 49159, 131072, **_TIED),
    ),
    "llama-3.1-8b": ("meta-llama/Llama-3.1-8B-Instruct", _llama("32 4096 14336 32 8")),
    "llama-3.1-70b": ("meta-llama/Llama-3.1-70B-Instruct", _llama("80 8192 28672 64 8")),
    "llama-3.2-1b": ("meta-llama/Llama-3.2-1B-Instruct", _llama("16 2048 8192 32 8", **_TIED)),
    "llama-3.2-3b": ("meta-llama/Llama-3.2-3B-Instruct", _llama("28 3072 8192 24 8", **_TIED)),
    "llama-3.3-70b": ("meta-llama/Llama-3.3-70B-Instruct", _llama("80 8192 28672 64 8")),
    "mistral-7b": (
        "mistralai/Mistral-7B-Instruct-v0.3",
        _config("mistral", "32 4096 14336 32 8", 32768, 32768, sliding_window=None),
    ),
    "mixtral-8x7b": (
        "mistralai/Mixtral-8x7B-Instruct-v0.1",
        _config("mixtral", "32 4096 14336 32 8", 32000, 32768, num_local_experts=8)
        | {"num_experts_per_tok": 2},
    ),
    "phi-4": ("microsoft/phi-4", _config("phi3", "40 5120 17920 40 10", 100352, 16384)),
    "qwen2.5-0.5b": ("Qwen/Qwen2.5-0.5B-Instruct", _qwen2("24 896 4864 14 2", is_small=True)),
    "qwen2.5-1.5b": ("Qwen/Qwen2.5-1.5B-Instruct", _qwen2("28 1536 8960 12 2", is_small=True)),
    "qwen2.5-3b": ("Qwen/Qwen2.5-3B-Instruct", _qwen2("36 2048 11008 16 2", is_small=True)),
    "qwen2.5-7b": ("Qwen/Qwen2.5-7B-Instruct", _qwen2("28 3584 18944 28 4")),
    "qwen2.5-14b": ("Qwen/Qwen2.5-14B-Instruct", _qwen2("48 5120 13824 40 8")),
    "qwen2.5-32b": ("Qwen/Qwen2.5-32B-Instruct", _qwen2("64 5120 27648 40 8")),
    "qwen2.5-72b": ("Qwen/Qwen2.5-72B-Instruct", _qwen2("80 8192 29568 64 8")),
    "qwen3-0.6b": ("Qwen/Qwen3-0.6B", _qwen3("28 1024 3072 16 8", **_TIED)),
    "qwen3-4b": ("Qwen/Qwen3-4B", _qwen3("36 2560 9728 32 8", **_TIED)),
    "qwen3-8b": ("Qwen/Qwen3-8B", _qwen3("36 4096 12288 32 8")),
    "qwen3-14b": ("Qwen/Qwen3-14B", _qwen3("40 5120 17408 40 8")),
    "qwen3-32b": ("Qwen/Qwen3-32B", _qwen3("64 5120 25600 64 8")),
    "qwen3-30b-a3b": ("Qwen/Qwen3-30B-A3B", _qwen3_moe("48 2048 6144 32 4", 768)),
    "qwen3-235b-a22b": ("Qwen/Qwen3-235B-A22B", _qwen3_moe("94 4096 12288 64 4", 1536)),
    "qwen3.5-4b": (
        "Qwen/Qwen3.5-4B",
        _qwen3_5("32 2560 9216 16 4", 32, "24 1024 4096 2560", **_TIED),
    ),
    "qwen3.5-9b": ("Qwen/Qwen3.5-9B", _qwen3_5("32 4096 12288 16 4", 32, "27 1152 4304 4096")),
    "qwen3.5-27b": ("Qwen/Qwen3.5-27B", _qwen3_5("64 5120 17408 24 4", 48, "27 1152 4304 5120")),
}


def built_in(name_or_id: str) -> tuple[str, dict[str, Any]] | None:
    wanted = name_or_id.lower()
    return next(
        (entry for name, entry in BUILT_IN.items() if wanted in (name, entry[0].lower())), None
    )
