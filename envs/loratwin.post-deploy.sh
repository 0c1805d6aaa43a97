#!/usr/bin/env bash
# Snakemake runs this in the project's folder, inside the environment that loratwin.yaml made.
set -euo pipefail
python -m pip install --quiet -r "$LORATWIN_PINS"  # envs/requirements.txt
# A project from `loratwin init` has no sources. Its jobs import the loratwin beside Snakemake.
if [ -d src/loratwin ]; then
    python -m pip install --quiet --no-deps -e .
fi
