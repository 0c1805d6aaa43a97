from loratwin.pipeline.figure_inputs import load_figure_inputs
from loratwin.pipeline.job import logged
from loratwin.report.throughput import draw_throughput

with logged(snakemake.log[0]):
    inputs = snakemake.input
    shown = load_figure_inputs(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_throughput(shown, snakemake.output.pdf)
