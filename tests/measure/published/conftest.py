import pytest
from measure.published.made_up import write_checkout


@pytest.fixture
def checkout(tmp_path):
    return write_checkout(tmp_path / "checkout")
