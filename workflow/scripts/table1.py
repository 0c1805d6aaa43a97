from loratwin.pipeline.job import logged
from loratwin.pipeline.subjects import load_subject
from loratwin.report.twin_error import write_twin_error

with logged(snakemake.log[0]):
    subject = load_subject(snakemake.input.profile, None, **snakemake.params.view)
    write_twin_error(subject, snakemake.input.validation or None, snakemake.output.csv)
