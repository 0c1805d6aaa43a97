from loratwin.paper.pipeline.figure_inputs import load_figure_inputs
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.twin_error import write_twin_error

with logged(snakemake.log[0]):
    shown = load_figure_inputs(snakemake.input.profile, None, **snakemake.params.view)
    write_twin_error(shown, snakemake.input.validation or None, snakemake.output.csv)
