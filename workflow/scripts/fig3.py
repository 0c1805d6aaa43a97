from loratwin.pipeline.job import logged
from loratwin.report.compute_cost import draw_compute_cost
from loratwin.report.subject import Subject

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = Subject.load(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_compute_cost(subject, snakemake.output.pdf)
