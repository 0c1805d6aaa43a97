from pathlib import Path

from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.notebooks import run_notebook

with logged(snakemake.log[0]):
    executed = Path(snakemake.output.notebook)
    run_notebook(snakemake.input.notebook, executed.parents[1], executed)
