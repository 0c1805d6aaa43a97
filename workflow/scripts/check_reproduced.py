from loratwin.files import write_text
from loratwin.pipeline.job import logged
from loratwin.pipeline.snapshot import compare_snapshots

with logged(snakemake.log[0]):
    verdict = compare_snapshots(snakemake.input.snapshot, snakemake.params.expected)
    write_text(snakemake.output.verdict, verdict)
print(verdict.splitlines()[0])
