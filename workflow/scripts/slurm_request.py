"""Prints the sbatch options for one_node.sbatch, given the arguments that Snakemake will get."""

import sys

from snakemake.cli import parse_args, parse_config
from snakemake.common.configfile import load_configfile
from snakemake.exceptions import WorkflowError
from snakemake.utils import update_config

from loratwin import WORKFLOW
from loratwin.core.errors import InputError
from loratwin.measure.live import requested_gib
from loratwin.paper.pipeline.config import checked_config

OTHER_RULES_GIB = 32  # eight jobs at once, of the largest in profiles/slurm/

try:
    _, arguments = parse_args(sys.argv[1:])
    config = {}
    for path in (WORKFLOW.with_name("config.yaml"), "config.yaml", *(arguments.configfile or ())):
        update_config(config, load_configfile(path))
    update_config(config, parse_config(arguments.config))
    # The job's GPU is not known yet, so `model: auto` is sized as the largest built-in shape.
    checked = checked_config(config, gpu_gib=float("inf"))
    profiling_gib = requested_gib(checked.profiling) if checked.measure else 0
except (InputError, OSError, ValueError, WorkflowError) as error:
    sys.exit(f"Error: {error}")

gpus = max(1, checked.profiling.gpus) if checked.measure else 1
print(f"--gpus={gpus} --mem={max(OTHER_RULES_GIB, profiling_gib)}G")
