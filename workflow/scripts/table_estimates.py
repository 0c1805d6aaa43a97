from pathlib import Path

from loratwin.core.estimate.constants import shipped_constants
from loratwin.measure import Measurements
from loratwin.measure.fit_estimates.sites import read_public_runs
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.estimates import write_estimates

with logged(snakemake.log[0]):
    folder = Path(snakemake.input.runs)
    runs = read_public_runs(folder, map(Measurements.load, snakemake.input.paper))
    write_estimates(runs, folder, shipped_constants(), Path(snakemake.output.table[0]).parent)
