from loratwin.core.errors import InputError
from loratwin.core.storage.files import write_text
from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.snapshot import REPRODUCED, compare_snapshots

with logged(snakemake.log[0]):
    summaries = zip(snakemake.input.imported, snakemake.params.shipped, strict=True)
    verdict = compare_snapshots(snakemake.input.snapshot, snakemake.params.expected, summaries)
    if snakemake.params.is_required and not verdict.startswith(REPRODUCED):
        print(verdict)
        raise InputError(
            f"{verdict.splitlines()[0]} That fails the run, since require_reproduced is true. "
            f"{snakemake.log[0]} has the comparison."
        )
    write_text(snakemake.output.verdict, verdict)
print(verdict.splitlines()[0])
