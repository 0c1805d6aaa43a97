import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support.fake_session import FakeSession
from support.toy import LLAMA

from loratwin.core.profile import load_profile
from loratwin.measure import Measurements
from loratwin.plan.folder import PLAN_FILES

RELEASED = Path(__file__).parents[1] / "released" / "5a4ea1d"
PLAN = f"plan rates.csv --profile {LLAMA}"
CELL = "--rates 1 --ranks 8 --adapters 2 --slots 2 --duration 10"
PROFILE = "profile --device cpu --effort quick"


@pytest.fixture(autouse=True)
def rates(loratwin):
    Path("rates.csv").write_text("adapter,rate\na,1\n")


@pytest.fixture
def released_plan(loratwin):
    return Path(shutil.copytree(RELEASED / "plan", "plan"))


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def in_process(arguments, **options):
    return subprocess.run([sys.executable, "-m", "loratwin", *arguments.split()], **options)


@pytest.fixture
def refusal(loratwin):
    """The one line with which a command refuses, before it has printed or changed anything."""

    def run(arguments):
        before = files()
        done = loratwin(arguments)
        assert (done.code, done.out, done.err.count("\n")) == (2, "", 1), done.err
        assert files() == before
        return done.err

    return run


def test_log_with_the_name_of_an_output_is_spared(refusal):
    log = {"time": [0, 60], "adapter": "a", "prompt_tokens": 9, "output_tokens": 9}
    pd.DataFrame(log).to_parquet("requests.parquet")
    assert "requests.parquet would be" in refusal(
        f"plan requests.parquet --profile {LLAMA} --out ."
    )


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("requests.parquet", f"plan logs/link --profile {LLAMA}"),
        ("requests.parquet", f"plan logs --profile {LLAMA}"),
        ("routing.csv", f"{PLAN} --adapters logs/link"),
        ("profile.json", "plan rates.csv --profile logs/link"),
    ],
)
def test_earlier_output_is_spared_when_it_is_an_input(
    refusal, released_plan, link, name, arguments
):
    Path("logs").mkdir()
    link((released_plan / name).absolute(), "logs/link")
    assert f"plan/{name} would be overwritten, and is the same file as" in refusal(arguments)


def test_file_on_standard_input_is_spared(released_plan):
    with Path("plan/requests.parquet").open("rb") as log:
        done = in_process(f"plan - --profile {LLAMA}", stdin=log, capture_output=True, text=True)
    assert done.returncode == 2 and "is the same file as the input" in done.stderr


@pytest.mark.parametrize("name", PLAN_FILES)
def test_foreign_file_is_not_overwritten(refusal, name):
    Path(name).write_text('{"format_version": 1}')
    assert f"{name} would be overwritten" in refusal(f"{PLAN} --out .")


def test_lone_profile_is_no_earlier_plan(refusal):
    load_profile(LLAMA).save("profile.json")
    assert "profile.json would be overwritten" in refusal(f"{PLAN} --out .")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("absent", path)])  # noqa: PTH211
def test_what_is_no_file_is_not_overwritten(refusal, make):
    make("serve.sh")
    assert "serve.sh would be overwritten" in refusal(f"{PLAN} --out .")


def test_edited_file_is_the_users(loratwin, refusal, released_plan):
    script = released_plan / "serve.sh"
    for _ in ("as released", "with checksums"):
        text = script.read_text()
        script.write_text(text.replace("127.0.0.1", "0.0.0.0"))
        assert "plan/serve.sh would be overwritten" in refusal(PLAN)
        script.write_text(text)
        assert loratwin(PLAN).code == 0
        assert "a=adapters/a" in script.read_text()


def test_plan_copied_without_its_checksums_is_replaced(loratwin):
    assert loratwin(PLAN).code == 0
    shutil.copytree("plan", "copy", ignore=shutil.ignore_patterns(".*"))
    assert loratwin(f"{PLAN} --out copy").code == 0


def test_working_folder_takes_a_plan_and_keeps_all_else(loratwin):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    before = files()
    assert [loratwin(f"{PLAN} --out .").code for _ in range(2)] == [0, 0]
    assert files().items() >= before.items()
    written = {*PLAN_FILES, ".loratwin-plan.json"} - {"gateway.yaml", "keda.yaml", "rollout.sh"}
    assert {path.name for path in files().keys() - before} == written
    assert not any(path.is_symlink() for path in Path().iterdir())


@pytest.mark.parametrize("out", ["logs", "logs/new/plan", "link/plan"])
def test_plan_is_not_written_among_the_logs(refusal, out):
    Path("logs").mkdir()
    Path("link").symlink_to("logs")
    shutil.copy("rates.csv", "logs")
    assert f"{out} is inside logs" in refusal(f"plan logs --profile {LLAMA} --out {out}")


def test_missed_plan_goes_beside_a_good_one(loratwin, released_plan):
    before = files()
    for _ in range(2):
        done = loratwin(f"{PLAN} --tpot 1ms")
        assert done.code == 1 and "report.html to plan/missed" in done.out
    assert files().items() >= before.items()
    assert "Raise --tpot" in Path("plan/missed/report.html").read_text()


def test_foreign_file_where_a_missed_plan_would_go_is_spared(refusal, released_plan):
    Path("plan/missed").mkdir()
    Path("plan/missed/report.html").write_text("mine")
    assert "plan/missed/report.html would be overwritten" in refusal(PLAN)


def test_plan_without_gpus_leaves_no_requests_of_the_last(loratwin, released_plan):
    plan = json.loads(Path("plan/plan.json").read_text()) | {"meets_target": False}
    Path("plan/plan.json").write_text(json.dumps(plan))
    Path("plan/serve.sh").unlink()
    assert loratwin(f"{PLAN} --tpot 1ms").code == 1
    assert not Path("plan/requests.parquet").exists()


def test_full_disk_leaves_the_last_plan(loratwin):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    assert loratwin(PLAN).code == 0
    Path("rates.csv").write_text("adapter,rate\nb,40\n")  # only requests.parquet is too big
    before = files()
    done = in_process(PLAN, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (done.returncode, files()) == (2, before)
    assert "Cannot write in plan" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "written"),
    [
        (PLAN, 0, "plan/plan.json"),
        (f"{PLAN} --json --tpot 1ms", 1, "plan/plan.json"),
        (f"{PLAN} --gpus 0", 2, None),
        (f"simulate --profile {LLAMA} {CELL} --out out.csv", 0, "out.csv"),
        (f"memory --profile {LLAMA} --slots 1 --rank 8", 0, None),
    ],
)
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closed_pipe_changes_neither_files_nor_status(arguments, code, written, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    variables = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = in_process(arguments, stdout=writer, stderr=writer, env=variables)
    os.close(writer)
    assert done.returncode == code
    assert written is None or Path(written).is_file()


@pytest.mark.parametrize(
    "arguments",
    [
        "--cases in/cases.csv --out in/cases.csv",
        "--cases in/cases.csv --out absent/../in/cases.csv",
        "--cases in/soft --out in/cases.csv",
        "--cases in/cases.csv --out hard",
        "--cases in/cases.csv --out in/mine.json",
        f"--profile in/mine.json {CELL} --out in/mine.json",
    ],
)
def test_simulate_spares_its_inputs(refusal, arguments):
    load_profile(LLAMA).save("in/mine.json")
    Path("in/cases.csv").write_text("profile,rates,ranks,adapters,slots\nmine.json,1,8,2,2\n")
    Path("in/soft").symlink_to("cases.csv")
    Path("hard").hardlink_to("in/cases.csv")
    assert f"{arguments.split()[-1]} would be overwritten" in refusal(f"simulate {arguments}")


def test_simulate_replaces_the_file_named_but_no_pipe(loratwin, refusal):
    assert loratwin(f"simulate --profile {LLAMA} {CELL} --out rates.csv").code == 0
    assert "mean_ttft_ms" in Path("rates.csv").read_text()
    os.mkfifo("pipe")
    assert "no plain file" in refusal(f"simulate --profile {LLAMA} {CELL} --out pipe")


@pytest.mark.parametrize(
    "name", ["profile.json", "measurements/runs.csv", "work/slots2-rank32.json"]
)
def test_profile_overwrites_no_foreign_file(refusal, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("{}")
    assert f"{name} would be overwritten" in refusal(f"{PROFILE} --vllm absent --out .")


def test_profile_spares_the_profile_of_a_plan(refusal, released_plan):
    assert "plan/profile.json would be" in refusal(f"{PROFILE} --vllm absent --out plan")


def test_profile_replaces_its_released_results_and_keeps_all_else(
    loratwin, refusal, tmp_path, monkeypatch
):
    shutil.copytree(RELEASED, "out")
    Path("out/measurements/notes.txt").write_text("mine")
    measure = f"{PROFILE} --out out --vllm {FakeSession(tmp_path / 'fake', monkeypatch).vllm}"
    assert [loratwin(measure).code for _ in range(2)] == [0, 0]
    assert load_profile("out/profile.json").name == "measured"
    assert Measurements.load("out/measurements").testbed.name == "measured"
    assert Path("out/measurements/notes.txt").read_text() == "mine"

    assert "out/profile.json would be overwritten" in refusal(f"{PLAN} --out out")
    load_profile("out/profile.json").with_changes(step={"base_ms": 5}).save("out/profile.json")
    assert "out/profile.json would be overwritten" in refusal(measure)
