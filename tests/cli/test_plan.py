import csv
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.toy import LLAMA

NAMES = [
    "two words",
    'say "hi"',
    "it's",
    "=1+1",
    "<script>x</script>",
    "模型",
    "$(touch x)",
    "-a,b",
]
PLAN = f"plan rates.csv --profile {LLAMA}"


@pytest.fixture
def rates(loratwin):
    with Path("rates.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("adapter", "rate", "rank"), *((n, 1, 8) for n in NAMES)])


def test_names_come_through_every_output_intact_and_inert(loratwin, rates):
    plan = loratwin(f"{PLAN} --json --out out").json
    assert plan == json.loads(Path("out/plan.json").read_text())
    assert sorted(plan["gpus"][0]["adapters"]) == sorted(NAMES)

    line = Path("out/serve.sh").read_text().splitlines()[-1]
    script = f'vllm() {{ printf "%s\\n" "$@"; }}\n{line}'
    words = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    modules = words[words.index("--lora-modules") + 1 :]
    served = [json.loads(m)["name"] if "," in m else m.split("=")[0] for m in modules]
    assert (sorted(served), Path("x").exists()) == (sorted(NAMES), False)

    routed = [
        row["adapter"] for row in csv.DictReader(Path("out/routing.csv").read_text().splitlines())
    ]
    assert sorted(routed) == sorted("'" * (name[0] in "=-") + name for name in NAMES)

    entries = yaml.safe_load(Path("out/litellm.yaml").read_text())["model_list"]
    assert sorted(entry["model_name"] for entry in entries) == sorted(NAMES)

    deployment = next(yaml.safe_load_all(Path("out/kubernetes.yaml").read_text()))
    words = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    modules = words[words.index("--lora-modules") + 1 :]
    served = [json.loads(m)["name"] if "," in m else m.split("=")[0] for m in modules]
    assert sorted(served) == sorted(name.replace("$", "$$") for name in NAMES)

    page = Path("out/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;x" in page and "模型" in page


def test_readable_output_has_the_answer_and_what_was_understood(loratwin):
    Path("rates.csv").write_text("adapter,rate\na,1\n")
    Path("plan").mkdir()
    Path("plan/notes.txt").write_text("mine")
    lines = loratwin(PLAN).out.splitlines()
    assert lines[0].startswith("1 GPU meets") and "Rank 16 is assumed" in "".join(lines)
    serve = shlex.split(next(line for line in lines if line.startswith("vllm serve")))
    assert serve[-2:] == ["--lora-modules", "a=adapters/a"]
    assert Path("plan/notes.txt").read_text() == "mine"


def test_target_that_nothing_meets_exits_with_1_and_says_why(loratwin, rates):
    finished = loratwin(f"{PLAN} --tpot 1ms")
    assert finished.code == 1
    assert "Raise --tpot" in finished.out and "Raise --tpot" in Path("plan/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ttft-p99 2", "with its unit"),
        ("--headroom 20", "a percentage"),
        ("--gpus 0", "gpus is 0"),
        ("--out rates.csv", "no writable folder"),
        ("--columns when=ts", "ROLE=COLUMN"),
        ("--layout ring", "placement or pool"),
        ("--router dice", "Unknown router"),
        ("--spare 2", "--layout pool"),
        ("--from nowhere", "nowhere"),
        ("--adapters .", "holds no adapter"),
    ],
)
def test_bad_flags_get_one_message_and_write_nothing(loratwin, rates, flags, message):
    finished = loratwin(f"{PLAN} {flags}")
    assert (finished.code, finished.err.count("\n"), Path("plan").exists()) == (2, 1, False)
    assert message in finished.err


def test_replay_without_a_server_says_so(loratwin, rates):
    assert loratwin(PLAN).code == 0
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        finished = loratwin(f"replay plan --url http://127.0.0.1:{unused.getsockname()[1]}")
    assert finished.code == 2 and "No vLLM answers" in finished.err


def test_model_and_context_to_serve_reach_the_serve_line(loratwin, rates):
    plan = loratwin(f"{PLAN} --json --model /models/mine --max-model-len 8192").json
    _, header, *_, line = Path("plan/serve.sh").read_text().splitlines()
    assert header.startswith("# 1 GPU meets the target.")
    assert line.startswith("vllm serve /models/mine ") and line.count("--max-model-len") == 1
    assert "--max-model-len 8192 " in line and plan["gpus"][0]["max_model_len"] == 8192


def test_output_is_utf8_in_an_ascii_locale(rates):
    variables = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "loratwin", *PLAN.split()]
    assert "TTFT ≤" in subprocess.check_output(command, env=variables).decode()


def test_files_folders_and_standard_input_make_one_log(loratwin):
    log = "time,adapter,prompt_tokens,output_tokens\n0,{0},9,9\n50.5,{0},9,9\n".format
    Path("logs").mkdir()
    Path("logs/a.csv").write_text(log("a"))
    Path("b.csv").write_text(log("b"))
    command = [sys.executable, "-m", "loratwin", "plan", "logs", "b.csv", "-", "--profile", LLAMA]
    plan = json.loads(subprocess.check_output([*command, "--json"], input=log("c").encode()))
    assert {each["name"]: each["requests"] for each in plan["adapters"]} == dict.fromkeys("abc", 2)


def test_flags_for_reading_reach_the_reader(loratwin):
    rows = [
        f"2026y073d 10h{minute:02}m,{name},9,9\n"
        for minute in range(3)
        for name in ["модель", "my-a", "my-old", "gpt"] * 20
    ]
    Path("log.csv").write_text("time,model,prompt_tokens,output_tokens\n" + "".join(rows), "koi8-r")
    flags = "--encoding koi8-r --only my-* --only м* --except *-old"
    words = [*f"plan log.csv --profile {LLAMA} --json {flags}".split()]
    words += ["--time-format", "%Yy%jd %Hh%Mm"]
    spread, exact = loratwin(words).json, loratwin([*words, "--exact-times"]).json
    assert [adapter["name"] for adapter in exact["adapters"]] == ["my-a", "модель"]
    assert exact["stretch"]["length_s"] < 150 < spread["stretch"]["length_s"]
