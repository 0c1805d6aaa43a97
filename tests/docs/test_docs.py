"""The docs' commands run and print what the docs show, and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These name the user's own files or those of a finished pipeline, or are studies, which
# test_wheel.py runs.
NEEDS_FILES = re.compile(r"results/|path/to/|my-gpu/|def run\(context")
EARLIER_PLAN = (
    "plan examples/requests.csv.gz --adapters examples/adapters.csv "
    "--gpu-type h100-sxm --model llama-3.1-8b"
)


NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


def blocks(language):
    """Each block of code, with the output that the page shows right after it, or else ""."""
    pattern = rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return [each for page in PAGES for each in re.findall(pattern, page.read_text(), re.M | re.S)]


def commands(program):
    """Each with the outputs that are shown for it, as the last line of its block."""
    found = {}
    for block, shown in blocks("sh"):
        lines = block.replace("\\\n", " ").splitlines()
        for line in lines:
            if match := re.match(rf"(?:\.venv/bin/)?{program}\b([^&|]*)", line.strip()):
                outputs = found.setdefault(shlex.join(shlex.split(match[1], comments=True)), [])
                outputs += [shown] * (line is lines[-1])
    return dict(sorted(found.items()))


def is_same_line(shown, printed):
    """`…` stands for any text. Another processor's rounding may move a figure a little."""
    parts = (map(re.escape, NUMBER.split(part)) for part in " ".join(shown.split()).split("…"))
    pattern = ".*".join(f"({NUMBER.pattern})".join(words) for words in parts)
    if not (found := re.fullmatch(pattern, " ".join(printed.split()))):
        return False
    wanted, got = (
        [float(number.replace(",", "")) for number in numbers]
        for numbers in (NUMBER.findall(shown), found.groups())
    )
    return got == pytest.approx(wanted, rel=0.05)


def assert_shows(shown, printed):
    lines = iter(printed.splitlines())
    for line in shown.splitlines():
        if line.strip(" …"):
            assert any(is_same_line(line, each) for each in lines), f"{line}\nis not in\n{printed}"


def test_a_stale_figure_or_word_in_shown_output_is_noticed():
    assert is_same_line("2 GPUs  meet … in 1,000 ms", "2 GPUs meet the target in 1,010 ms")
    assert not is_same_line("2 GPUs meet", "3 GPUs meet")
    assert not is_same_line("2 GPUs meet", "2 GPUs miss")


@pytest.fixture(scope="module")
def earlier_plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier") / "plan"
    words = [sys.executable, "-m", "loratwin", *EARLIER_PLAN.split(), "--out", folder]
    subprocess.run(words, cwd=ROOT, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("line", [c for c in commands("loratwin") if not NEEDS_FILES.search(c)])
def test_loratwin_command_runs(line, loratwin, request):
    shutil.copytree(ROOT / "examples", "examples")
    words = shlex.split(line)
    if "--check" in words:  # the only device that every machine has
        words[1:1] = ["--device", "cpu"]
    elif words[0] == "profile":  # measuring needs a server, so only its plan is made
        words.insert(1, "--plan")
    if re.search(r"--(from|plan) plan\b", line):
        shutil.copytree(request.getfixturevalue("earlier_plan"), "plan")
    done = loratwin(words)
    outputs = commands("loratwin")[line]
    assert done.code == any("miss the target" in shown for shown in outputs), done.err
    for shown in outputs:
        assert_shows(shown, done.out)


@pytest.mark.parametrize("line", commands("make"))
def test_make_target_exists(line):
    assert (
        subprocess.run(["make", "-n", *shlex.split(line)], cwd=ROOT, capture_output=True).returncode
        == 0
    )


@pytest.mark.parametrize(
    ("code", "shown"),
    [block for block in blocks("python") if not NEEDS_FILES.search(block[0])],
    ids=lambda text: text[:30],
)
def test_python_example_prints_what_is_shown(code, shown, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert printed
    assert_shows(shown, printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
