from pathlib import Path

from loratwin.estimate.constants import shipped_constants
from loratwin.pipeline.job import logged
from loratwin.report.estimates import write_estimates

with logged(snakemake.log[0]):
    table, figure = Path(snakemake.output.table[0]), Path(snakemake.output.figure[0])
    write_estimates(Path(snakemake.input.runs), shipped_constants(), table, figure)
