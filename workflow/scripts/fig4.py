from loratwin.pipeline.job import logged
from loratwin.pipeline.subjects import load_subject
from loratwin.report.loading_cost import draw_loading_cost

with logged(snakemake.log[0]):
    inputs = snakemake.input
    subject = load_subject(inputs.profile, inputs.measurements, **snakemake.params.view)
    draw_loading_cost(subject, snakemake.output.pdf)
