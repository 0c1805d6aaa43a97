from loratwin.paper.pipeline.figure_inputs import load_figure_inputs
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.twin_against_real import draw_twin_against_real

with logged(snakemake.log[0]):
    inputs = snakemake.input
    shown = load_figure_inputs(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_twin_against_real(shown, snakemake.output.pdf)
