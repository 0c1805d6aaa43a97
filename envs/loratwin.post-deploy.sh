#!/usr/bin/env bash
# Snakemake runs this in the checkout, inside the environment that loratwin.yaml made.
set -euo pipefail
python -m pip install --quiet -r envs/requirements.txt -e .
