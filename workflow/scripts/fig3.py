from loratwin.paper.pipeline.figure_inputs import load_figure_inputs
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.compute_cost import draw_compute_cost

with logged(snakemake.log[0]):
    inputs = snakemake.input
    shown = load_figure_inputs(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_compute_cost(shown, snakemake.output.pdf)
