"""Executing a notebook on a run's results."""

import os
import tempfile
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbconvert import HTMLExporter

from loratwin.core.storage.files import write_text


def run_notebook(source: str | Path, results: str | Path, path: str | Path) -> None:
    """Write `path` as .ipynb with its outputs, and as .html."""
    notebook = nbformat.read(source, as_version=4)
    # With no folders to search, "python3" is this interpreter, not a kernel of the user's.
    specs = KernelSpecManager(kernel_dirs=[])
    environment = {**os.environ, "LORATWIN_RESULTS": str(Path(results).resolve())}
    # Sockets in a private folder open no port on a shared machine.
    with tempfile.TemporaryDirectory() as folder:
        kernel = AsyncKernelManager(kernel_spec_manager=specs, transport="ipc", ip=f"{folder}/k")
        client = NotebookClient(notebook, kernel, record_timing=False, startup_timeout=300)
        client.execute(cwd=str(Path(source).parent), env=environment, cleanup_kc=True)
    write_text(Path(path).with_suffix(".ipynb"), nbformat.writes(notebook))
    write_text(Path(path).with_suffix(".html"), HTMLExporter().from_notebook_node(notebook)[0])
