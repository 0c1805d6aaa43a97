"""What the Snakemake workflow needs besides the science: config, logs, records and checks."""
