# Change a key with `--config seed=1`, or several with `--configfile FILE`.
# workflow/quick.yaml is a small example. docs/pipeline.md describes every key.

# Everything that a run writes goes here.
results: results

# The logs of the paper's H100 runs: their archive, a checkout of the authors' repository, or "download".
# With them, the shipped summaries of those runs and the shipped profiles are rebuilt from scratch.
published: null
# Where "download" goes. null is the authors' repository, at the commit that loratwin pins.
download:
  url: null
  commit: null

# Seeds the simulated requests and the models.
seed: 0

# A shipped profile's name, or {name: ..., profile: FILE}, or {name: ..., measurements: FOLDER},
# or {name: ..., gpu_type: l40s, model: qwen3-8b} with any other argument of `estimate_profile`.
# An entry of the long form may also override keys of `sweep` and `figures` for itself, unscaled,
# and take its request lengths from a log of yours with `trace: FILE`.
testbeds:
  - h100-64gb-llama-3.1-8b
  - h100-64gb-qwen-2.5-7b
  - name: cpu-micro-llama
    measurements: resources/cpu-micro-llama
    sweep: {rates_per_s: [3.2, 1.6, 0.8, 0.4, 0.2, 0.1], ranks: [8, 32], duration_s: 300, shards: 1}

# Measure one more testbed on a live vLLM: true, false, or auto for wherever a GPU is visible.
measure: auto
profiling:
  name: measured
  # A config.json, or a built-in shape. auto is qwen2.5-7b, or a smaller one if that does not fit.
  model: auto
  # Passed on to `vllm serve`, as in [--tensor-parallel-size, 2].
  server_args: []
  # standard takes 20 minutes of one GPU, and thorough an hour; quick is for a first try.
  effort: standard

# Rates, adapters and slots here and in `figures` suit an H100, and scale to each testbed's capacity.
sweep:
  # A scenario is any 3 different rates (requests a second to one adapter) with any 3 ranks.
  rates_per_s: [3.2, 1.6, 0.8, 0.4, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125]
  ranks: [8, 16, 32]
  # The cells searched for each scenario: adapters served (N) and slots on the GPU (G).
  adapters: [16, 32, 64, 96, 128, 160, 192, 256, 320, 384]
  slots: [16, 32, 64, 96, 128, 160, 192, 256, 320, 384]
  # A run starves if it serves under this share of the tokens offered.
  served_share: 0.9
  # Label by a latency target instead, as in {ttft_p99_ms: 2000, tpot_ms: 100, headroom: 0.2}.
  slo: null
  # Simulated time of each run.
  duration_s: 3600
  # Jobs for each testbed. A killed run loses at most the shards in progress.
  shards: 3

figures:
  # The scenario that fig1 varies, and that fig7 draws when there are no measurements.
  rates_per_s: [0.1, 0.05, 0.025]
  ranks: [8, 16]
  # What each holds fixed: fig1 the slots, and fig7 the adapters.
  slots: 64
  adapters: 256

learn:
  # Folds of the cross-validation, and the seeds over which table2 gives intervals.
  folds: 5
  seeds: 3

studies:
  in_default_run: true
  # Whose profile and trace the planning studies and your own use. null is the paper's Llama.
  testbed: null
  # Raise these on a cluster: seeds for the intervals, the length of a run, and scenarios sampled.
  seeds: 3
  duration_s: 1200
  scenarios: 32

# The target `general`: one model for every GPU. A scenario takes a quarter of a second of one core.
# On a cluster, raise `scenarios` to as many as 1000000. Each shard is one job.
general:
  scenarios: 400
  scenarios_per_shard: 200

# true fails the run unless its results match results/expected.
require_reproduced: false

# A folder of public runs, with which table_estimates computes its errors afresh. fit_estimates needs
# it, and the wheel with the kernel tables, which is downloaded if null.
estimates:
  runs: null
  wheel: null
