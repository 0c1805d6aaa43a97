from loratwin.pipeline.job import logged
from loratwin.report.subject import Subject
from loratwin.report.throughput import draw_throughput

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = Subject.load(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_throughput(subject, snakemake.output.pdf)
