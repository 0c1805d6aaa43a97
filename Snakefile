"""Rebuilds the study: profiles, the sweep, the models, and every figure and table."""

from snakemake.utils import min_version

min_version("9.0")


configfile: "config.yaml"


report: "workflow/captions/workflow.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/profiles.smk"
include: "workflow/rules/sweep.smk"
include: "workflow/rules/learn.smk"


rule all:
    default_target: True
    input:
        rules.fig8.input,
        rules.table2.input,
