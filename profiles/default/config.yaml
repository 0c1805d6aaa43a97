# Snakemake's flags for every run of this workflow.
rerun-incomplete: true
# The optimising scheduler starts a solver for each choice, and gains nothing on one-core jobs.
scheduler: greedy
