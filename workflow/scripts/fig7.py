from loratwin.pipeline.job import logged
from loratwin.report.subject import Subject
from loratwin.report.twin_against_real import draw_twin_against_real

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = Subject.load(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_twin_against_real(subject, snakemake.output.pdf)
