import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.toy import LLAMA

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "loratwin"
LAYERS = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/extending.md").read_text(), re.MULTILINE)
PAPERS_SIDE = {"learn", "general", "report", "studies", "pipeline"}
# Only earlier releases' workflows import these. They are files, so that code digests see them.
OLD_NAMES = ("loratwin.pipeline.subjects", "loratwin.profile.stored")


def imported_layers(path):
    pattern = r"^\s*(?:from loratwin import |(?:from|import) loratwin\.)(\w+)"
    return set(re.findall(pattern, path.read_text(), re.MULTILINE))


def test_imports_run_one_way():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    upward = {
        (path.relative_to(PACKAGE).as_posix(), imported)
        for place, layer in enumerate(LAYERS)
        for path in (PACKAGE / layer).rglob("*.py")
        for imported in imported_layers(path) & set(LAYERS[place + 1 :])
    }
    assert upward == set()


def test_only_recommend_imports_the_papers_side_from_outside_it():
    importers = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in PAPERS_SIDE
        and imported_layers(path) & PAPERS_SIDE
    }
    assert importers == {"cli/recommend.py"}


@pytest.mark.parametrize(
    "command",
    [
        "plan log.csv --rank 8",
        "simulate --rates 0.1 --ranks 8 --adapters 8 --slots 8",
        "memory --slots 8 --rank 8",
    ],
)
def test_operators_command_loads_nothing_of_the_papers_side(command, tmp_path):
    rows = "".join(f"{second},a,100,50\n" for second in range(60))
    (tmp_path / "log.csv").write_text(f"timestamp,adapter,prompt_tokens,output_tokens\n{rows}")
    code = (
        "import atexit, json, sys; from loratwin.cli import main; "
        "atexit.register(lambda: print(json.dumps(list(sys.modules)))); main()"
    )
    words = [sys.executable, "-c", code, *command.split(), "--profile", LLAMA]
    modules = json.loads(subprocess.check_output(words, cwd=tmp_path).splitlines()[-1])
    loaded = {name.split(".")[1] for name in modules if name.startswith("loratwin.")}
    assert "profile" in loaded
    assert not loaded & PAPERS_SIDE


def test_old_names_are_left_to_old_workflows():
    sources = [
        *PACKAGE.rglob("*.py"),
        *(ROOT / "workflow").rglob("*.py"),
        *ROOT.glob("workflow/*/*.smk"),
    ]
    assert [path for path in sources if any(name in path.read_text() for name in OLD_NAMES)] == []
