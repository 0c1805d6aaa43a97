import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/extending.md").read_text(), re.MULTILINE)


def test_imports_run_one_way():
    package = ROOT / "src" / "loratwin"
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(LAYERS)
    upward = {
        (path.relative_to(package).as_posix(), imported)
        for place, layer in enumerate(LAYERS)
        for path in (package / layer).rglob("*.py")
        for imported in re.findall(r"^\s*(?:from|import) loratwin\.(\w+)", path.read_text(), re.M)
        if imported in LAYERS[place + 1 :]
    }
    assert upward == set()
