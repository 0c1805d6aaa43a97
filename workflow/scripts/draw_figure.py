from pkgutil import resolve_name

from loratwin.paper.pipeline.figure_inputs import load_figure_inputs
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    inputs = snakemake.input
    shown = load_figure_inputs(inputs.profile, inputs.measurements, **snakemake.params.view)
    resolve_name(snakemake.params.function)(shown, snakemake.output.pdf)
