#!/usr/bin/env bash
# The whole pipeline as one job on one GPU node. From the checkout, after `make env`:
#     sbatch workflow/one_node.sbatch [arguments for Snakemake]
# docs/clusters.md says what to build first if the node has no internet.
#SBATCH --job-name=loratwin
#SBATCH --nodes=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=03:00:00
#SBATCH --output=loratwin-%j.log
set -euo pipefail

# With exec, a cancel reaches Snakemake, which stops its jobs and unlocks the folder.
exec .venv/bin/snakemake --cores "$SLURM_CPUS_PER_TASK" "$@"
