import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.toy import LLAMA

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "loratwin"
MAY_IMPORT = {
    "core": {"core"},
    "measure": {"core", "measure"},
    "plan": {"core", "plan"},
    "paper": {"core", "measure", "plan", "paper"},
    "cli": {"core", "measure", "plan", "paper", "cli"},
}
# Each imports only those before it.
CORE = ["storage", "workload", "profile", "estimate", "twin", "tables", "traces", "search"]


def imports(path, inside="loratwin"):
    pattern = rf"^\s*(?:from {inside} import |(?:from|import) {inside}\.)([a-z]\w+)"
    return set(re.findall(pattern, path.read_text(), re.MULTILINE))


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_each_part_imports_only_what_it_may(part):
    found = {name for path in (PACKAGE / part).rglob("*.py") for name in imports(path)}
    assert part in found
    assert found <= MAY_IMPORT[part]


def test_imports_run_one_way_in_the_core():
    assert {path.parent.name for path in PACKAGE.glob("core/*/__init__.py")} == set(CORE)
    upward = {
        (path.name, imported)
        for place, layer in enumerate(CORE)
        for path in (PACKAGE / "core" / layer).rglob("*.py")
        for imported in imports(path, "loratwin.core") & set(CORE[place + 1 :])
    }
    assert upward == set()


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
    assert "core" in loaded
    assert "paper" not in loaded
