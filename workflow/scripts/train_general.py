from loratwin.files import write_text
from loratwin.general.labels import read_shards
from loratwin.pipeline.config import GeneralSettings
from loratwin.pipeline.job import logged
from loratwin.studies import general
from loratwin.studies.frame import Context

with logged(snakemake.log[0]):
    given, params = snakemake.input, snakemake.params
    context = Context.load(given.profiles, given.measurements, params.settings, params.seed)
    labels = read_shards(given.shards, GeneralSettings(**params.general).shards)
    finding, rules = general.run(context, labels)
    finding.save(snakemake.output.figure, snakemake.output.table)
    write_text(snakemake.output.words, rules)
