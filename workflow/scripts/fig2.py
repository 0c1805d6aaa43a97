from loratwin.pipeline.job import logged
from loratwin.pipeline.subjects import load_subject
from loratwin.report.memory_cost import draw_memory_cost

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = load_subject(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_memory_cost(subject, snakemake.output.pdf)
