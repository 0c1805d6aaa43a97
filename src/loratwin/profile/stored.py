"""An old name, kept for the workflows that `loratwin init` has written."""

from loratwin.profile.schema import SHIPPED_FOLDER  # noqa: F401
