import json
import shlex
from pathlib import Path

import pytest
from support.toy import LLAMA

from loratwin import estimate_profile, load_plan, load_profile
from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.estimate.served import as_served

SMALL = Path(__file__).parents[1] / "core" / "estimate" / "models" / "small.json"
L4 = "--gpu-type l4 --base-model qwen2.5-1.5b"
CELL = "--rates 0.1 --ranks 8 --adapters 8 --slots 4 --duration 300"


@pytest.fixture
def log(loratwin):
    rows = "".join(f"{i / 25},a{i % 6},1500,100\n" for i in range(1500))
    Path("log.csv").write_text(f"time,adapter,prompt_tokens,output_tokens\n{rows}")
    return "log.csv --rank 8"


def test_written_estimate_simulates_as_the_flags_do(loratwin):
    assert loratwin(f"estimate {L4} --kv-cache-dtype fp8 --out mine.json").code == 0
    assert load_profile("mine.json") == estimate_profile("l4", "qwen2.5-1.5b", kv_dtype="fp8")
    stored = loratwin(f"simulate --profile mine.json {CELL} --json").json
    direct = loratwin(f"simulate {L4} --kv-dtype fp8 {CELL} --json").json
    assert direct == stored | {"profile": "estimated-l4-qwen2.5-1.5b-instruct"}


def test_estimate_replaces_an_estimate_and_nothing_else(loratwin):
    assert [loratwin(f"estimate {L4} --out p.json").code for _ in range(2)] == [0, 0]
    load_profile(LLAMA).save("p.json")
    assert loratwin(f"estimate {L4} --out p.json").code == 2
    assert load_profile("p.json") == load_profile(LLAMA)


@pytest.mark.parametrize(
    "command", ["estimate", f"simulate {CELL}", "recommend --rates 3 --ranks 8 --json"]
)
def test_every_command_says_that_it_estimates(loratwin, command):
    finished = loratwin(f"{command} {L4}")
    assert finished.code == 0
    assert "estimated, not measured" in finished.err and "left out of its fit" in finished.err


def test_gpus_lists_what_gpu_type_takes(loratwin):
    names = [gpu["name"] for gpu in loratwin("gpus --json").json]
    assert {"a10g", "a40", "l40s", "a100-pcie-80gb", "h100-pcie", "h100-nvl", "t4"} <= set(names)
    assert all(name in loratwin("gpus").out for name in names)


def test_tensor_parallel_server_counts_as_its_gpus(loratwin, log):
    flags = f"plan {log} --gpu-type a100-sxm-80gb --model qwen3-14b --tensor-parallel 2"
    finished, plan = loratwin(f"{flags} --compare"), load_plan("plan/plan.json")
    servers = len(plan.gpus)
    assert servers > 1 and f"{2 * servers} GPUs, as {servers} servers of 2, meet" in finished.out
    counts = [plan.lower_bound_gpus, *filter(None, plan.baselines.values())]
    assert all(count % 2 == 0 for count in counts) and min(counts[1:]) >= 2 * servers
    script = Path("plan/serve.sh").read_text()
    words = shlex.split(script.splitlines()[-1])
    assert words[2] == "Qwen/Qwen3-14B" and words[words.index("--tensor-parallel-size") + 1] == "2"
    for text in (script, Path("plan/report.html").read_text(), plan.basis):
        assert "estimated, not measured" in text and "LoRA with tensor parallelism" in text
    assert len(loratwin(f"{flags} --gpus {2 * servers + 3} --json").json["gpus"]) <= servers + 1
    assert loratwin(f"{flags} --gpus 1").code == 2


@pytest.mark.parametrize("model", ["meta-llama/Llama-3.1-70B-Instruct", "mixtral-8x7b", str(SMALL)])
def test_model_of_another_shape_beside_a_profile_is_refused(loratwin, log, model):
    finished = loratwin([*f"plan {log} --profile {LLAMA} --model".split(), model])
    assert finished.code == 2 and "not of the shape" in finished.err
    assert not Path("plan").exists()


@pytest.mark.parametrize(("model", "warns"), [("acme/big-70b", True), ("acme/Llama-3.1-8B", False)])
def test_model_known_only_by_another_name_gets_a_warning(loratwin, model, warns):
    finished = loratwin(f"simulate --profile {LLAMA} --model {model} {CELL}")
    assert (finished.code, "was not checked" in finished.err) == (0, warns)


def test_model_beside_a_profile_is_served_by_its_id_and_its_weights_are_noticed(loratwin):
    Path("awq.json").write_text(
        json.dumps(BUILT_IN["llama-3.1-8b"][1] | {"quantization_config": {"quant_method": "awq"}})
    )
    assert "w4a16 weights" in loratwin(f"simulate --profile {LLAMA} --model awq.json {CELL}").err
    served = as_served(load_profile(LLAMA), "llama-3.1-8b", None)
    assert served.model.name == "meta-llama/Llama-3.1-8B-Instruct"
    requantized = estimate_profile("l4", "awq.json", quantization="fp8")
    assert requantized.server_args == () and requantized.estimate.needs_checkpoint


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu-type t4 --model qwen3-0.6b --dtype bfloat16", "no bfloat16"),
        (f"{L4} --vllm-version 0.8.5 --async-scheduling", "has no --async-scheduling"),
        (f"{L4} --max-num-seqs 512 --max-num-batched-tokens 128", "is over"),
        ("--gpu-type l4", "--gpu-type with --model"),
        (f"{L4} --profile {LLAMA}", "not both"),
        (f"--profile {LLAMA} --tensor-parallel 2", "cannot change a stored profile"),
        ("--gpu-type l4 --model llama-3.1-70b", "Raise --tensor-parallel"),
        ("--gpu-type l4 --model lama", "llama-3.1-8b"),
    ],
)
def test_bad_choice_is_refused(loratwin, flags, message):
    finished = loratwin(f"simulate {flags} {CELL}")
    assert finished.code == 2 and message in finished.err


@pytest.fixture
def memory(loratwin):
    def run(flags, model="llama-3.1-8b"):
        Path("small.json").write_text(SMALL.read_text())
        return loratwin(f"memory --model {model} --slots 8 --rank 16 --json {flags}").json

    return run


@pytest.mark.parametrize(
    ("flags", "reason"),
    [("--max-model-len 8192", "max_position_embeddings"), ("--tensor-parallel 5", "vocabulary")],
)
def test_server_that_vllm_rejects_does_not_start(memory, flags, reason):
    figures = memory(f"--gpu-memory 24GiB {flags}", "small.json")
    assert (figures["starts"], figures["is_marginal"]) == (False, False)
    assert reason in figures["refusal"]


def test_longest_model_len_is_the_last_that_starts_and_is_marginal(memory):
    longest = memory("--gpu-type l4")["longest_model_len"]
    at, over, far = (
        memory(f"--gpu-type l4 --max-model-len {n}") for n in (longest, longest + 1, 99)
    )
    assert [each["starts"] for each in (at, over, far)] == [True, False, True]
    assert [each["is_marginal"] for each in (at, over, far)] == [True, True, False]


def test_slots_follow_the_lora_flags_and_the_version(memory):
    def values(flags):
        return memory(f"--gpu-type h100-sxm {flags}")["slot_mib"] * 2**20 / (32 * 16 * 2)

    whole = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    assert values("") == whole
    assert values("--lora-target-modules q_proj,o_proj") == whole - 3 * (4096 + 14336)
    assert values("--tensor-parallel 2 --fully-sharded-loras") == whole / 2
    assert values("--vllm-version 0.32.0") == pytest.approx(whole + 2 * 132352 / 32, rel=1e-3)


def test_host_memory_is_what_an_h100_pinned(memory):
    # 86 MiB an adapter of rank 16, in resources/lora-kernels/pinning.csv.
    assert memory("--gpu-type h100-sxm --adapters 1024")["host_gib"] == 86
