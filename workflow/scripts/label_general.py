from loratwin.core.storage.files import write_text
from loratwin.paper.general.labels import label_cases
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    labels = label_cases(
        snakemake.params.seed, range(snakemake.params.first, snakemake.params.stop)
    )
    write_text(snakemake.output.labels, labels.to_csv(index=False, float_format="%.6g"))
