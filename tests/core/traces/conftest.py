import pytest
from support.toy import LLAMA

from loratwin.core.profile import load_profile
from loratwin.core.traces import read_traffic


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a file of traffic."""

    def run(content, **options):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_traffic(path, load_profile(LLAMA), **options)

    return run
