from loratwin.core.twin import compile_now
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    compile_now(with_mechanisms=snakemake.rule == "compile_mechanisms")
