from loratwin.pipeline.job import logged
from loratwin.pipeline.subjects import load_subject
from loratwin.report.twin_against_real import draw_twin_against_real

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = load_subject(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_twin_against_real(subject, snakemake.output.pdf)
