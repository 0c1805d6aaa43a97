import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from loratwin.cli import main


def pytest_collection_modifyitems(items):
    """The longest files go first, so that short ones keep every worker busy at the end."""
    items.sort(key=lambda item: item.path.parent.name != "workflow")


@pytest.fixture(autouse=True)
def kernels_are_compiled_once():
    """An argument of another type would cost a user up to half a minute."""

    def extra_signatures():
        kernels = getattr(sys.modules.get("loratwin.core.compiled"), "KERNELS", ())
        return [signature for kernel in kernels for signature in kernel.signatures[1:]]

    before = extra_signatures()
    yield
    assert extra_signatures() == before


@pytest.fixture(scope="session")
def published():
    """The shipped summaries of the paper's runs. Shared between tests: copy before changing."""
    from loratwin.measure import Measurements

    folders = sorted((Path(__file__).parents[1] / "resources").glob("h100-*"))
    return {folder.name: Measurements.load(folder) for folder in folders}


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """One fresh profile of the real CPU server, and a plan from it."""
    from support.real_plan import RealPlan

    return RealPlan(tmp_path_factory.mktemp("real"))


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))


@pytest.fixture
def loratwin(monkeypatch, capsys, tmp_path, request):
    """Runs the command in an empty folder. Text is split at spaces; a list is passed as it is.

    A report's charts take most of a small plan's time, so only tests marked `charts` draw them.
    """
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("charts"):
        for name in ("traffic", "timeline", "slots", "adapters"):
            monkeypatch.setattr(f"loratwin.plan.page.charts.{name}_svg", lambda *_: "")

    def run(arguments):
        words = arguments.split() if isinstance(arguments, str) else list(map(str, arguments))
        monkeypatch.setattr(sys, "argv", ["loratwin", *words])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return Finished(exit_info.value.code or 0, *capsys.readouterr())

    return run
