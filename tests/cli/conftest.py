import json
import sys
from typing import NamedTuple

import pytest

from loratwin.cli import main


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))


@pytest.fixture
def loratwin(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder. Text is split at spaces; a list is passed as it is."""
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        words = arguments.split() if isinstance(arguments, str) else list(map(str, arguments))
        monkeypatch.setattr(sys, "argv", ["loratwin", *words])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return Finished(exit_info.value.code or 0, *capsys.readouterr())

    return run
