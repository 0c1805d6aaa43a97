from pathlib import Path

from loratwin.core.storage.files import write_document, write_text
from loratwin.measure import Measurements
from loratwin.measure.fit_estimates.constants import fit_constants
from loratwin.measure.fit_estimates.sites import read_public_runs
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    given, folder = snakemake.input, Path(snakemake.input.runs)
    runs = read_public_runs(folder, map(Measurements.load, given.paper))
    constants, errors = fit_constants(Path(given.wheel), Path(given.lora_times), runs, folder)
    write_document(snakemake.output.constants, constants)
    write_text(snakemake.output.kernel_errors, errors.to_csv(index=False, float_format="%.1f"))
