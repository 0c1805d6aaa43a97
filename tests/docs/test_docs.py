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


@pytest.mark.parametrize("line", [c for c in commands("loratwin") if not NEEDS_FILES.search(c)])
def test_loratwin_command_runs(line, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    words = shlex.split(line)
    if "--check" in words:  # the only device that every machine has
        words[1:1] = ["--device", "cpu"]
    elif words[0] == "profile":  # measuring needs a server, so only its plan is made
        words.insert(1, "--plan")
    first = [EARLIER_PLAN.split()] if re.search(r"--(from|plan) plan\b", line) else []
    for each in [*first, words]:
        done = subprocess.run(
            [sys.executable, "-m", "loratwin", *each], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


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
def test_python_example_prints_something(code, tmp_path):
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
