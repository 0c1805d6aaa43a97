#!/usr/bin/env bash
# The whole pipeline as one job on one GPU node. From the checkout or a project:
#     bash workflow/one_node.sbatch [arguments for Snakemake]
# submits it with the GPUs and memory that the config needs. With sbatch in place of bash, it
# takes the requests below, which suit the built-in models on one GPU.
# docs/clusters.md says what to build first if the node has no internet.
#SBATCH --job-name=loratwin
#SBATCH --nodes=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=03:00:00
#SBATCH --output=loratwin-%j.log
set -euo pipefail
PATH="$PWD/.venv/bin:$PATH"  # without a .venv, the active environment serves

if [ -z "${SLURM_JOB_ID:-}" ]; then
    shipped=$(python -c 'import loratwin; print(loratwin.WORKFLOW.parent)')
    request=$(python "$shipped/workflow/scripts/slurm_request.py" "$@")
    exec sbatch $request "$0" "$@"
fi

# With exec, a cancel reaches Snakemake, which stops its jobs and unlocks the folder.
exec snakemake --cores "$SLURM_CPUS_PER_TASK" "$@"
