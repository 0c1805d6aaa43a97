"""Hybrids, latent attention and drafts, against sizes that their makers or vLLM's logs state."""

import json
import os
import zipfile
from pathlib import Path

import pytest
from support.faults import FAULTS

from loratwin import InputError, Replay, ServerConfig, estimate_profile, load_profile, simulate
from loratwin.core.estimate.budget import memory_figures
from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.profile import StepShape
from loratwin.core.profile.margin import margin_of

DEEPSEEK = {
    **{"num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432},
    **{"num_attention_heads": 128, "vocab_size": 129280, "max_position_embeddings": 163840},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"v_head_dim": 128, "n_routed_experts": 256, "num_experts_per_tok": 8},
    **{"moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3},
}
NEMOTRON = {
    "hybrid_override_pattern": "M-" * 23 + "M*" * 4 + "--",
    **{"num_hidden_layers": 56, "hidden_size": 4480, "intermediate_size": 15680},
    **{"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 131072},
    **{"mamba_num_heads": 128, "mamba_head_dim": 80, "n_groups": 8, "ssm_state_size": 128},
    **{"conv_kernel": 4, "mlp_hidden_act": "relu2", "max_position_embeddings": 131072},
}
EAGLE3 = BUILT_IN["llama-3.1-8b"][1] | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
_STEP = StepShape(8, 16, 32, 100, 9000, 4)
A10G = {"vllm_version": "0.18.0", "max_model_len": 2048, "gpu_memory_utilization": 0.9}


def billions(model, **more):
    return estimate_profile("b200-sxm", model, **more).weights_gib * 2**30 / 2e9


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (DEEPSEEK, 671),
        (NEMOTRON, 8.89),
        ("qwen3.5-9b", 9.45),
        (FAULTS / "servers/exaone.json", 2.41),
    ],
)
def test_model_is_recognised_by_its_structure_and_has_its_size(model, size):
    assert billions(model) == pytest.approx(size, rel=0.01)


def test_latent_cache_is_whole_on_every_gpu():
    for gpus in (1, 8):
        profile = estimate_profile("b200-sxm", DEEPSEEK, tensor_parallel=gpus)
        assert profile.kv_bytes_per_token == 61 * 576 * 2


def test_sparse_attention_reads_only_its_top_tokens():
    index = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
    dense, sparse = (
        estimate_profile("h200-sxm", c, tensor_parallel=8) for c in (DEEPSEEK, DEEPSEEK | index)
    )
    assert sparse.physics.window.tokens == 2048
    assert sparse.step.context_token_ms < dense.step.context_token_ms / 4
    assert sparse.memory.groups == dense.memory.groups  # it still keeps every token


@pytest.mark.parametrize(
    ("settings", "spared_billions"),
    [
        ({"ignore": ["lm_head", "re:.*mlp.gate$"]}, 0),
        ({"ignore": ["re:.*self_attn.*"]}, 11.4),
        ({"exclude_modules": [f"model.layers.{n}.self_attn.o_proj" for n in range(61)]}, 7.2),
        ({"exclude_modules": ["model.layers.0.self_attn*", "mtp.layers.0.mlp*"]}, 0),
        ({"modules_to_not_convert": ["shared_experts", "gate"]}, 2.55),
        ({"ignore": [r"re:.*mlp\.(gate|up|down)_proj.*"]}, 1.19),
    ],
)
def test_modules_that_a_checkpoint_leaves_out_keep_their_16_bits(settings, spared_billions):
    plain, partly = (
        billions(DEEPSEEK | {"quantization_config": {"quant_method": "fp8"} | each})
        for each in ({}, settings)
    )
    assert 2 * (partly - plain) == pytest.approx(spared_billions, abs=0.05)


@pytest.mark.parametrize(
    ("drafts", "block_tokens", "concurrency"),
    [({}, 528, 83.71), ({"draft_model": "ngram", "draft_tokens": 5}, 544, 24.64)],
)
def test_hybrids_blocks_and_concurrency_are_those_of_a_real_start(
    drafts, block_tokens, concurrency
):
    """From Manas Pathak's logs, in mapathak-commits/inference-wall."""
    figures = memory_figures(estimate_profile("a10g", "qwen3.5-4b", **A10G, **drafts), 0, 8)
    assert figures["block_tokens"] == block_tokens
    assert figures["max_concurrency"] == pytest.approx(concurrency, rel=0.03)


def test_hybrids_slots_cover_its_recurrent_layers():
    def slot_mib(*modules):
        profile = estimate_profile("h100-sxm", "qwen3.5-9b", lora_target_modules=modules)
        return memory_figures(profile, 1, 16)["slot_mib"]

    assert slot_mib("out_proj") == 24 * (4096 + 4096) * 16 * 2 / 2**20
    assert slot_mib("o_proj") == slot_mib("out_proj") / 3
    assert "in_proj_qkv" in estimate_profile("l4", "qwen3.5-4b").estimate.adapter_modules


def test_family_without_lora_serves_only_its_base_model():
    profile = estimate_profile("h100-sxm", BUILT_IN["qwen3-8b"][1] | {"model_type": "step3p7"})
    assert simulate(profile, Replay([0], [-1], [9], [9], []), ServerConfig(0)).finished == 1
    with pytest.raises(InputError, match="no LoRA"):
        simulate(profile, Replay([0], [0], [9], [9], [8]), ServerConfig(1))


@pytest.mark.parametrize(
    ("model", "draft", "more_gib", "layers"),
    [("llama-3.1-8b", EAGLE3, 0.79, 33 / 32), ("qwen3.5-9b", "mtp", 0.46, 9 / 8)],
)
def test_draft_takes_memory_for_its_weights_and_its_cache(model, draft, more_gib, layers):
    plain = estimate_profile("h100-sxm", model)
    profile = estimate_profile("h100-sxm", model, draft_model=draft, draft_tokens=1)
    assert profile.weights_gib - plain.weights_gib == pytest.approx(more_gib, abs=0.01)
    assert profile.kv_bytes_per_token == layers * plain.kv_bytes_per_token
    assert profile.without_speculation().step_ms(_STEP) == plain.step_ms(_STEP)
    assert margin_of(profile, True).slower > margin_of(plain, True).slower


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_model": "ngram"}, "--draft-tokens"),
        ({"tokens_per_step": 2}, "--draft-model"),
        ({"draft_model": "mtp", "draft_tokens": 1}, "no MTP layers"),
        ({"draft_model": "ngram", "draft_tokens": 2, "tokens_per_step": 3.5}, "1 to 3"),
        ({"draft_model": "ngram", "draft_tokens": 2, "tokens_per_step": 0.7}, "1 to 3"),
        ({"draft_model": EAGLE3 | {"hidden_size": 2048}, "draft_tokens": 1}, "hidden_size"),
        ({"draft_model": "ngram", "draft_tokens": 8}, "--max-num-batched-tokens 9,216"),
    ],
)
def test_wrong_draft_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        estimate_profile("h100-sxm", "llama-3.1-8b", **settings)


def test_tokens_a_step_are_never_guessed(tmp_path):
    profile = estimate_profile("h100-sxm", "llama-3.1-8b", draft_model="ngram", draft_tokens=3)
    profile.save(tmp_path / "profile.json")
    assert load_profile(tmp_path / "profile.json") == profile
    with pytest.raises(InputError, match="--tokens-per-step"):
        simulate(profile, Replay([0], [0], [9], [9], [8]), ServerConfig(1))


def gain(clients, model, drafts, **settings):
    """The throughput with speculation, as a multiple of that without."""
    count = 4 * clients
    traffic = Replay(
        [0] * count, [-1] * count, [256] * count, range(100, 100 + count), [], concurrency=clients
    )
    own, plain = (
        simulate(estimate_profile("a10g", model, **settings, **each), traffic, ServerConfig(0))
        for each in (drafts, {})
    )
    return own.output_tok_s / plain.output_tok_s


def test_speculation_gains_for_one_client_and_loses_for_many():
    drafts = {"draft_model": "mtp", "draft_tokens": 4, "tokens_per_step": 2.6}
    assert gain(1, "qwen3.5-4b", drafts, **A10G) > 1.3
    assert gain(64, "qwen3.5-4b", drafts, **A10G) < 1


def test_most_configs_in_the_wheel_are_understood():
    if not (path := os.environ.get("LORATWIN_KERNEL_WHEEL")):
        pytest.skip("set LORATWIN_KERNEL_WHEEL to the wheel that envs/aisimulate.txt pins")
    with zipfile.ZipFile(Path(path)) as wheel:
        names = [
            n for n in wheel.namelist() if "/model_configs/" in n and n.endswith("_config.json")
        ]
        configs = [json.loads(wheel.read(name)) for name in names if "hf_quant" not in name]

    def is_understood(config):
        try:
            return estimate_profile("b200-sxm", config, max_model_len=2048).weights_gib > 0
        except InputError as error:
            assert "a part that loratwin does not understand" in str(error)
            return False

    assert sum(map(is_understood, configs)) >= 0.75 * len(configs) > 0
