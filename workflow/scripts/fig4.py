from loratwin.pipeline.job import logged
from loratwin.report.loading_cost import draw_loading_cost
from loratwin.report.subject import Subject

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = Subject.load(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_loading_cost(subject, snakemake.output.pdf)
