from loratwin.core.profile import load_profile
from loratwin.core.storage.files import write_text
from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.settings import sweep_for
from loratwin.paper.pipeline.shards import gather_labels

with logged(snakemake.log[0]):
    sweep = sweep_for(load_profile(snakemake.input.profile), snakemake.params.sweep)
    labels = gather_labels(sweep, snakemake.input.shards)
    write_text(snakemake.output.labels, labels.to_csv(index=False, float_format="%.8g"))
