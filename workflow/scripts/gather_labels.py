from loratwin.files import write_text
from loratwin.pipeline.job import logged
from loratwin.pipeline.shards import gather_labels

with logged(snakemake.log[0]):
    write_text(snakemake.output.labels, gather_labels(snakemake.input.shards).to_csv(index=False))
