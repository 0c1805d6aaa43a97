import pytest
from support.fake_session import FakeSession


@pytest.fixture
def fake(tmp_path, monkeypatch):
    return FakeSession(tmp_path / "fake", monkeypatch)
