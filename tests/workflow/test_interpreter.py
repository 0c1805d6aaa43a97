import pytest

from loratwin.core.errors import InputError
from loratwin.paper.pipeline.job import shell_safe_python


def test_awkward_folder_above_the_project_is_left_out(tmp_path, monkeypatch):
    project = tmp_path / "my clone (2)"
    project.mkdir()
    monkeypatch.chdir(project)
    assert shell_safe_python(f"{project}/.venv/bin/python") == "./.venv/bin/python"
    assert shell_safe_python("/usr/bin/python3") == "/usr/bin/python3"
    with pytest.raises(InputError, match="plain name"):
        shell_safe_python(f"{tmp_path}/my env/bin/python")
