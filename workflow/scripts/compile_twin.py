from loratwin.pipeline.job import logged
from loratwin.twin import compile_now

with logged(snakemake.log[0]):
    compile_now(with_mechanisms=True)
