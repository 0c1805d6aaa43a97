from loratwin.pipeline.job import logged
from loratwin.report.memory_cost import draw_memory_cost
from loratwin.report.subject import Subject

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = Subject.load(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_memory_cost(subject, snakemake.output.pdf)
