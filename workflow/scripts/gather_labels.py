from loratwin.files import write_text
from loratwin.pipeline.job import logged
from loratwin.pipeline.scaled import sweep_for
from loratwin.pipeline.shards import gather_labels
from loratwin.profile import load_profile

with logged(snakemake.log[0]):
    sweep = sweep_for(load_profile(snakemake.input.profile), snakemake.params.sweep)
    labels = gather_labels(sweep, snakemake.input.shards)
    write_text(snakemake.output.labels, labels.to_csv(index=False, float_format="%.8g"))
