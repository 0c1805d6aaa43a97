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
        ("kit/draw/line.py", True),
        ("kit/draw/__init__.py", True),
        ("kit/core/sums.py", True),
        ("kit/core/tables/factors.csv", True),
        ("kit/draw/circle.py", False),
        ("kit/unused.py", False),
    ],
)
def test_digest_follows_imports_and_nothing_else(tmp_path, edited, matters):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before = code_digest(tmp_path / "script.py", package=tmp_path / "kit")
    (tmp_path / edited).write_text(FILES[edited] + "\nCHANGED = True\n")
    assert (code_digest(tmp_path / "script.py", package=tmp_path / "kit") != before) == matters
