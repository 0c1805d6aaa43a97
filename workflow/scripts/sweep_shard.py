from loratwin.files import write_text
from loratwin.pipeline.job import logged
from loratwin.pipeline.scaled import sweep_for
from loratwin.pipeline.shards import label_shard
from loratwin.profile import load_profile

with logged(snakemake.log[0]):
    profile = load_profile(snakemake.input.profile)
    sweep = sweep_for(profile, snakemake.params.sweep)
    print(f"Rates {sweep.rates_per_s}, adapters {sweep.adapters}, slots {sweep.slots}.")
    labels = label_shard(profile, sweep, int(snakemake.wildcards.shard), snakemake.params.seed)
    write_text(snakemake.output.labels, labels.to_csv(index=False, float_format="%.8g"))
