from importlib import import_module

from loratwin.paper.pipeline.job import logged
from loratwin.paper.studies.study import Context

with logged(snakemake.log[0]):
    given, params = snakemake.input, snakemake.params
    context = Context.load(given.profiles, given.measurements, params.settings, params.seed)
    finding = import_module(params.module).run(context)
    finding.save(snakemake.output.figure, snakemake.output.table)
