import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def published_path():
    path = os.environ.get("LORATWIN_PUBLISHED")
    if not path:
        pytest.skip("set LORATWIN_PUBLISHED to the published data (see docs/published-data.md)")
    return Path(path)


@pytest.fixture(scope="session")
def published(published_path):
    """The real measurements, by testbed name. Shared between tests: copy before changing."""
    from loratwin.measure.published import import_published

    return import_published(published_path)
