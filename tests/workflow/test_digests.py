import pytest

from loratwin.paper.pipeline.digests import code_digest

FILES = {
    "script.py": "import json\nfrom kit.draw import line",
    "kit/__init__.py": "",
    "kit/unused.py": "",
    "kit/draw/__init__.py": "",
    "kit/draw/line.py": "def line():\n    from ..core.sums import add",
    "kit/draw/circle.py": "",
    "kit/core/__init__.py": "",
    "kit/core/sums.py": "",
    "kit/core/tables/factors.csv": "",
}


@pytest.mark.parametrize(
    ("edited", "matters"),
    [
        ("script.py", True),
        ("kit/draw/line.py", True),
        ("kit/draw/__init__.py", True),
        ("kit/core/sums.py", True),
        ("kit/core/tables/factors.csv", True),
        ("kit/draw/circle.py", False),
        ("kit/unused.py", False),
    ],
)
def test_digest_follows_imports_and_nothing_else(tmp_path, edited, matters):
    def digest(folder, files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        return code_digest(folder / "script.py", package=folder / "kit")

    changed = FILES | {edited: FILES[edited] + "\nCHANGED = True\n"}
    assert (digest(tmp_path / "before", FILES) != digest(tmp_path / "after", changed)) == matters
