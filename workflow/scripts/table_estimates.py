from pathlib import Path

from loratwin.core.estimate.constants import shipped_constants
from loratwin.measure import Measurements
from loratwin.measure.fit_estimates.sites import read_public_runs
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.estimates import write_estimates, write_site_errors

with logged(snakemake.log[0]):
    given, folder = snakemake.input, Path(snakemake.output[0]).parent
    if given.runs:
        runs = read_public_runs(Path(given.runs), map(Measurements.load, given.paper))
        write_estimates(runs, Path(given.runs), shipped_constants(), folder)
    else:
        write_site_errors(shipped_constants(), folder)
