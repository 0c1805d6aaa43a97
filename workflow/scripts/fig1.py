from loratwin.pipeline.job import logged
from loratwin.pipeline.subjects import load_subject
from loratwin.report.throughput import draw_throughput

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = load_subject(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_throughput(subject, snakemake.output.pdf)
