from loratwin.core.storage.files import write_text
from loratwin.paper.general.labels import read_shards
from loratwin.paper.pipeline.config import GeneralSettings
from loratwin.paper.pipeline.job import logged
from loratwin.paper.studies import general
from loratwin.paper.studies.study import Context

with logged(snakemake.log[0]):
    given, params = snakemake.input, snakemake.params
    context = Context.load(given.profiles, given.measurements, params.settings, params.seed)
    labels = read_shards(given.shards, GeneralSettings(**params.general).shards)
    finding, rules = general.run(context, labels)
    finding.save(snakemake.output.figure, snakemake.output.table)
    write_text(snakemake.output.words, rules)
