from loratwin.measure.environments import ensure_environment
from loratwin.pipeline.job import logged

with logged(snakemake.log[0]):
    print(ensure_environment(f"server-{snakemake.params.device}"))
