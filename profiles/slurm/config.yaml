# snakemake --profile profiles/slurm --config measure=true
# docs/clusters.md shows how to name a partition, an account and a kind of GPU.
executor: slurm
jobs: 50
local-cores: 2
# A shared file system shows a job's output late.
latency-wait: 60

# For every rule that is not listed below. runtime is in minutes.
default-resources:
  gpu: 0
  mem_mb: 2000
  runtime: 20

set-threads:
  # The server, its engine and the load client.
  measure_start: 8

set-resources:
  # measure_start states its own GPUs, memory and time, which follow from the model and the plan.
  import_published: {mem_mb: 4000, runtime: 30}
  calibrate: {mem_mb: 4000, runtime: 60}
  validate: {mem_mb: 4000, runtime: 30}
  sweep_shard: {mem_mb: 2000, runtime: 60}
  train_models: {mem_mb: 4000, runtime: 60}
  run_study: {mem_mb: 4000, runtime: 60}
  label_general: {mem_mb: 2000, runtime: 60}
  # It holds every shard in memory.
  train_general: {mem_mb: 4000 + 8 * input.size_mb, runtime: 30 + int(input.size_mb / 10)}
  run_notebook: {mem_mb: 4000, runtime: 20}
