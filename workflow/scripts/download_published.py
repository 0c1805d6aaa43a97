from loratwin.measure.published import download_published
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    download_published(snakemake.output.repository, **snakemake.params.download)
