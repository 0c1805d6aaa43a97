"""The H100 measurements published with arXiv 2508.08343."""

from loratwin.measure.published.download import download_published
from loratwin.measure.published.importer import import_published
from loratwin.measure.published.layout import PUBLISHED_TESTBEDS

__all__ = ["PUBLISHED_TESTBEDS", "download_published", "import_published"]
