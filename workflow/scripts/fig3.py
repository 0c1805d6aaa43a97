from loratwin.pipeline.job import logged
from loratwin.pipeline.subjects import load_subject
from loratwin.report.compute_cost import draw_compute_cost

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = load_subject(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_compute_cost(subject, snakemake.output.pdf)
