"""An old name, kept for the workflows that `loratwin init` has written."""

from loratwin.pipeline.figure_inputs import load_figure_inputs as load_subject  # noqa: F401
