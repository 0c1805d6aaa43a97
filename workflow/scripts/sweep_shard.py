from loratwin.core.profile import load_profile
from loratwin.core.storage.files import write_text
from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.settings import sweep_for
from loratwin.paper.pipeline.shards import label_shard

with logged(snakemake.log[0]):
    profile = load_profile(snakemake.input.profile)
    sweep = sweep_for(profile, snakemake.params.sweep)
    print(f"Rates {sweep.rates_per_s}, adapters {sweep.adapters}, slots {sweep.slots}.")
    labels = label_shard(profile, sweep, int(snakemake.wildcards.shard), snakemake.params.seed)
    write_text(snakemake.output.labels, labels.to_csv(index=False, float_format="%.8g"))
