from loratwin.pipeline.job import logged
from loratwin.report.subject import Subject
from loratwin.report.twin_error import write_twin_error

with logged(snakemake.log[0]):
    subject = Subject.load(snakemake.input.profile, None, **snakemake.params.view)
    write_twin_error(subject, snakemake.input.validation or None, snakemake.output.csv)
