import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def twin_is_compiled_once():
    """An argument of another type would cost a user half a minute, without a word."""
    fleet = sys.modules.get("loratwin.core.twin.fleet")
    kernels = (fleet.run_stock, fleet.run_with_hooks) if fleet else ()
    before = [max(1, len(kernel.signatures)) for kernel in kernels]
    yield
    assert [max(1, len(kernel.signatures)) for kernel in kernels] == before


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
