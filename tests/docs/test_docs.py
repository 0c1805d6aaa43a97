"""The docs' commands run, and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These name the user's own files, or those of a finished pipeline.
NEEDS_FILES = re.compile(r"results/|path/to/|my-gpu/")
EARLIER_PLAN = (
    "plan examples/requests.csv.gz --adapters examples/adapters.csv "
    "--gpu-type h100-sxm --model llama-3.1-8b"
)


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def commands(program):
    lines = (line for block in blocks("sh") for line in block.replace("\\\n", " ").splitlines())
    found = (re.match(rf"(?:\.venv/bin/)?{program}\b([^&|]*)", line.strip()) for line in lines)
    return sorted({shlex.join(shlex.split(match[1], comments=True)) for match in found if match})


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
    assert done.code == 0, done.err


@pytest.mark.parametrize("line", commands("make"))
def test_make_target_exists(line):
    assert (
        subprocess.run(["make", "-n", *shlex.split(line)], cwd=ROOT, capture_output=True).returncode
        == 0
    )


@pytest.mark.parametrize(
    "code",
    [code for code in blocks("python") if not NEEDS_FILES.search(code)],
    ids=lambda c: c[:40],
)
def test_python_example_prints_something(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
