import numpy as np
import pytest

from loratwin import InputError, Replay, ServerConfig, estimate_profile, load_profile, simulate
from loratwin.core.estimate.gpus import known_gpus
from loratwin.core.profile import StepShape

ONE_DECODE, FULL_PREFILL = StepShape(0, 0, 1, 0, 100), StepShape(0, 0, 0, 2048)


def llama(gpu="h100-sxm", **settings):
    return estimate_profile(gpu, "llama-3.1-8b", **settings)


@pytest.mark.parametrize("gpu", known_gpus().values(), ids=known_gpus())
def test_no_gpu_beats_its_data_sheet_or_falls_far_behind(gpu):
    profile = llama(gpu.name)
    reading_ms, arithmetic_ms = 15.0e9 / gpu.bandwidth_gb_s / 1e6, 2048 * 13.96 / gpu.tflops
    assert 1 < profile.step_ms(ONE_DECODE) / reading_ms < 2.3
    assert 0.95 < profile.step_ms(FULL_PREFILL) / arithmetic_ms < 2.3


def test_saved_estimate_opens_whole(tmp_path):
    profile = estimate_profile("h200-sxm", "gpt-oss-120b", tensor_parallel=2, kv_dtype="fp8")
    profile.save(tmp_path / "profile.json")
    assert load_profile(tmp_path / "profile.json") == profile


@pytest.mark.parametrize(
    ("gpu", "version", "expected"),
    [
        ("h100-sxm", None, (64, 8192, 1024, True)),
        ("h100-sxm", "0.11.0", (16, 8192, 1024, False)),
        ("a100-sxm-80gb", "0.32.0", (16, 2048, 256, True)),
        ("b200-sxm", "0.35.0", (64, 16384, 1024, True)),
    ],
)
def test_defaults_are_those_of_the_version_and_the_gpu(gpu, version, expected):
    engine = llama(gpu, vllm_version=version).engine
    limits = (engine.max_batched_tokens, engine.max_sequences)
    assert (engine.block_tokens, *limits, engine.async_scheduling) == expected


def test_weight_only_types_speed_up_decodes_and_not_prefills():
    plain, packed, fp8 = (llama(quantization=kind) for kind in (None, "w4a16", "fp8"))
    assert packed.step_ms(ONE_DECODE) < fp8.step_ms(ONE_DECODE) < plain.step_ms(ONE_DECODE)
    assert fp8.step_ms(FULL_PREFILL) < plain.step_ms(FULL_PREFILL) < packed.step_ms(FULL_PREFILL)


def test_fp8_has_no_faster_arithmetic_on_ampere():
    plain, fp8 = (llama("a100-sxm-80gb", quantization=kind) for kind in (None, "fp8"))
    assert fp8.step_ms(FULL_PREFILL) > plain.step_ms(FULL_PREFILL)


def test_more_gpus_help_less_over_pcie():
    def gain(gpu):
        return llama(gpu).step_ms(FULL_PREFILL) / llama(gpu, tensor_parallel=2).step_ms(
            FULL_PREFILL
        )

    assert gain("h100-pcie") < gain("h100-sxm") < 2


def test_few_tokens_read_few_experts():
    profile = estimate_profile("h100-sxm", "qwen3-30b-a3b")
    assert profile.step_ms(StepShape(0, 0, 128, 0)) > 3 * profile.step_ms(ONE_DECODE)


def test_host_adds_under_sync_and_is_a_floor_in_eager_mode():
    waited_ms = llama(async_scheduling=False).step_ms(ONE_DECODE) - llama().step_ms(ONE_DECODE)
    assert 1 < waited_ms < 3
    slow, fast = (llama(gpu, enforce_eager=True) for gpu in ("h100-sxm", "b200-sxm"))
    assert slow.step_ms(ONE_DECODE) == fast.step_ms(ONE_DECODE) > 2 * llama().step_ms(ONE_DECODE)


def test_idle_slots_cost_time_unless_kernels_follow_the_active_adapters():
    few, many = (StepShape(slots, 32, 64, 0, adapters=4) for slots in (4, 128))
    stock, following = llama(), llama(specialize_active_lora=True)
    assert stock.step_ms(many) > stock.step_ms(few) + 5
    assert following.step_ms(many) == following.step_ms(few) == stock.step_ms(few)


@pytest.mark.parametrize(("version", "is_free"), [("0.8.5", False), ("0.35.0", True)])
def test_step_without_adapters_skips_lora_in_newer_versions(version, is_free):
    profile = llama(vllm_version=version)
    with_slots = profile.step_ms(StepShape(64, 16, 32, 0))
    assert (with_slots == profile.step_ms(StepShape(0, 0, 32, 0))) == is_free


@pytest.mark.parametrize(
    ("gpu", "model", "settings"),
    [
        ("l4", "gpt-oss-20b", {}),  # its contexts outgrow the window
        ("l4", "qwen3-0.6b", {"enforce_eager": True}),  # the GPU overtakes the host
        ("h100-sxm", "llama-3.1-8b", {"async_scheduling": False}),
    ],
)
def test_twin_takes_the_sum_of_the_profiles_steps(gpu, model, settings):
    profile = estimate_profile(gpu, model, max_model_len=4096, **settings)
    profile = profile.with_changes(physics={"host": profile.physics.host.model_copy(
        update={"intake_ms": 0, "intake_token_ms": 0, "batch_change_ms": 0,
                "batch_change_token_ms": 0, "unhidden_ms": 0})})  # fmt: skip
    requests, prompt, output = 32, 20, 2000
    traffic = Replay([0] * requests, [0] * requests, [prompt] * requests, [output] * requests, [16])
    outcome = simulate(profile, traffic, ServerConfig(4, cold_start=False))
    contexts = requests * (prompt + np.arange(1, output))
    steps_ms = profile.step_ms(StepShape(4, 16, requests, 0, contexts, 1), cpu_adapters=1)
    assert np.ptp(np.diff(steps_ms)) > 1e-6 or not profile.engine.async_scheduling
    assert outcome.tpot.mean_ms == pytest.approx(steps_ms.mean(), rel=1e-6)


def test_windows_let_more_long_requests_run_at_once():
    profile = estimate_profile("h100-sxm", "gpt-oss-120b")
    traffic = Replay([0] * 60, [-1] * 60, [8000] * 60, [3000] * 60, [])
    running = simulate(profile, traffic, ServerConfig(0), series_interval_s=0.1).series["running"]
    assert 1.7 < running.max() / (profile.kv_tokens(0, 8) / 8000) < 2


@pytest.mark.parametrize("chunk", [64, 512, 8192])
def test_no_chunking_beats_the_lower_bound(chunk):
    profile = estimate_profile("h100-sxm", "qwen3-30b-a3b")
    steps_ms = 8192 / chunk * profile.step_ms(StepShape(8, 8, 0, chunk, adapters=1))
    assert 0 < profile.least_ms(StepShape(8, 8, 0, 8192)) <= steps_ms


def test_estimate_names_its_evidence_and_its_gaps():
    dense = estimate_profile("h200-sxm", "qwen3-8b").estimate
    assert f"typically {dense.error_pct:.0f}% off" in dense.statement
    assert dense.cautions == dense.lora_cautions == ()
    experts = estimate_profile("h100-pcie", "mixtral-8x7b", quantization="fp8").estimate
    assert experts.error_pct > dense.error_pct
    assert "the GPU h100-pcie" in experts.cautions[0]
    assert "LoRA on a mixture of experts" in experts.lora_cautions[0]


def test_described_gpu_takes_the_rest_from_the_one_it_is_like(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("like: h100-sxm\nMemory_GiB: 79.19\nbandwidth_gb_s: 3350\ntflops: 989\n")
    assert (llama(path).physics, llama(path).memory) == (llama().physics, llama().memory)
    path.write_text("like: h100-sxm\nmemory_gib: 79,19\nbandwidth_gb_s: 3350\ntflops: 989\n")
    with pytest.raises(InputError, match=r"mine\.yaml: memory_gib"):
        llama(path)


@pytest.mark.parametrize(
    ("gpu", "settings", "message"),
    [
        ("h100", {}, "Did you mean .*h100-sxm"),
        ("l4", {"quantization": "int3"}, "fp8, fp4"),
        ("l4", {"max_model_len": 200_000}, "max_position_embeddings"),
        ("l4", {"vllm_version": "latest"}, "such as"),
        ("l4", {"lora_target_modules": ["mlp"]}, "'mlp'"),
    ],
)
def test_bad_setting_is_refused(gpu, settings, message):
    with pytest.raises(InputError, match=message):
        llama(gpu, **settings)
