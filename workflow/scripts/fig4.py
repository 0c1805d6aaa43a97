from loratwin.paper.pipeline.figure_inputs import load_figure_inputs
from loratwin.paper.pipeline.job import logged
from loratwin.paper.report.loading_cost import draw_loading_cost

with logged(snakemake.log[0]):
    inputs = snakemake.input
    shown = load_figure_inputs(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_loading_cost(shown, snakemake.output.pdf)
