import pytest
from support.fake_session import FakeSession

from loratwin.measure.live import start_plan


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Nothing is calibrated on its timed runs, so they can be very short."""
    session = FakeSession(tmp_path / "fake", monkeypatch)
    effort = start_plan.effort_of(session.settings())._replace(run_s=0.25, batches=(2,))
    monkeypatch.setitem(start_plan._EFFORTS, ("cpu", "quick"), effort)
    return session
