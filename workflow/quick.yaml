# The whole pipeline in about a minute: snakemake --cores all --configfile workflow/quick.yaml
# Its runs are too short and too few for the numbers to be quoted.
results: results/quick
testbeds: [h100-64gb-llama-3.1-8b]
measure: false
profiling:
  effort: quick
sweep:
  rates_per_s: [1.6, 0.4, 0.1, 0.05, 0.025, 0.0125]
  ranks: [8, 16]
  adapters: [16, 32, 64, 128, 256, 384]
  slots: [16, 32, 64, 128]
  duration_s: 600
  shards: 2
learn:
  folds: 2
  seeds: 2
studies:
  in_default_run: false
  seeds: 2
  duration_s: 120
  scenarios: 8
general:
  scenarios: 40
  scenarios_per_shard: 20
