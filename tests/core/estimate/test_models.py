import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loratwin import InputError, estimate_profile
from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.estimate.quantization import stored_type

MODELS = Path(__file__).parent / "models"
SMALL = json.loads((MODELS / "small.json").read_text())
ATTENTION, MLP, EMBEDDINGS = 20 * 2560 * 2 * (2560 + 640), 20 * 3 * 2560 * 6400, 2 * 65536 * 2560
TOWER = 4 * 256 * (4 * 256 + 3 * 1024)


@pytest.mark.parametrize(
    ("name", "weight_bytes"),
    [
        ("small.json", 2 * (ATTENTION + MLP + EMBEDDINGS)),
        ("granite.json", 2 * (ATTENTION + MLP + EMBEDDINGS)),
        ("modelopt-fp8", ATTENTION + MLP + 2 * EMBEDDINGS),
        ("modelopt-fp8/config.json", ATTENTION + MLP + 2 * EMBEDDINGS),
        ("awq.json", (ATTENTION + MLP) * (0.5 + 2.5 / 128) + 2 * EMBEDDINGS),
        ("moe.json", 2 * (ATTENTION + 4 * MLP + EMBEDDINGS)),
        ("multimodal.json", 2 * (ATTENTION + MLP + EMBEDDINGS + TOWER)),
    ],
)
def test_weights_follow_the_models_files(name, weight_bytes):
    weights_gib = estimate_profile("l4", MODELS / name).weights_gib
    assert weights_gib == pytest.approx(weight_bytes / 2**30, abs=0.001)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama-3.1-8b", 8.03), ("qwen2.5-7b", 7.62), ("mixtral-8x7b", 46.7), ("qwen3-30b-a3b", 30.5),
     ("phi-4", 14.66), ("gemma-2-9b", 9.24), ("llama-3.2-1b", 1.24), ("qwen2.5-32b", 32.8)],
)  # fmt: skip
def test_built_in_model_has_its_published_size(name, billions):
    weights_gib = estimate_profile("b200-sxm", name).weights_gib
    assert weights_gib * 2**30 / 2e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_model_is_served_by_its_hub_id_and_found_by_it(name):
    profile = estimate_profile("b200-sxm", name)
    assert profile.model.name == BUILT_IN[name][0]
    assert estimate_profile("b200-sxm", profile.model.name) == profile


def compressed(bits, kind, **more):
    group = {"weights": {"num_bits": bits, "type": kind}} | more
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ({"quant_method": "gptq", "bits": 8}, "w8a16"),
        ({"quant_method": "GPTQ", "bits": 4}, "w4a16"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "fp4"),
        (compressed(8, "int", input_activations={"num_bits": 8}), "w8a8"),
        (compressed(8, "int", input_activations=None), "w8a16"),
        (compressed(8, "float", input_activations={"num_bits": 8}), "fp8"),
        (compressed(4, "int", input_activations=None), "w4a16"),
    ],
)
def test_weight_type_is_read_from_the_config(stored, name):
    assert stored_type({"quantization_config": stored}, "model").name == name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lora_rank": 512}, "qk_rope_head_dim"),
        ({"text_config": SMALL | {"linear_num_key_heads": 16}}, "linear_num_key_heads"),
        ({"layer_types": ["full_attention", "conv"] * 10}, "'conv'"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"compress_ratios": [4] * 20}, "compress_ratios"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder"),
        ({"architectures": ["BertModel"]}, "not a text generator"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "'gptq'"),
        ({"num_local_experts": 4, "num_experts_per_tok": 5}, "5 of 4 experts"),
        ({"hidden_size": "2560"}, "hidden_size"),
    ],
)
def test_other_models_are_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        estimate_profile("l4", SMALL | changes)


def test_window_lowers_the_kv_cache_needed_to_start_only_where_it_is_on():
    long = SMALL | {"max_position_embeddings": 100_000, "sliding_window": 1024}
    assert estimate_profile("l4", long | {"model_type": "qwen2"}).tokens_to_start() == 100_000
    window_tokens = 1024 + 2 * 2048 + 64  # with two steps in flight, and a block that it straddles
    assert estimate_profile("l4", long | {"model_type": "any"}).tokens_to_start() == window_tokens
    half = estimate_profile("l4", long | {"model_type": "gemma2"}).tokens_to_start()
    assert half == pytest.approx((100_000 + window_tokens) / 2, abs=32)


KEYS = [*SMALL, "text_config", "vision_config", "layer_types", "rope_scaling", "sliding_window"]
KEYS += ["num_experts", "num_experts_per_tok", "head_dim", "quantization_config", "mlp_only_layers"]
KEYS += ["kv_lora_rank", "qk_rope_head_dim", "full_attention_interval", "hybrid_override_pattern"]
KEYS += ["sliding_window_pattern", "moe_layer_freq", "layers_block_type", "max_window_layers"]
ODD = [None, 0, -1, 1, 3, 2**24, 2**40, 1.5, True, "x", [], ["x"], {}, {"factor": "x"}, {"a": 1}]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(ODD), max_size=3))
def test_odd_config_gives_a_profile_or_a_message(changes):
    try:
        assert estimate_profile("l4", SMALL | changes).step.base_ms > 0
    except InputError as error:
        assert "\n" not in str(error)
