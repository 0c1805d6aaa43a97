# The constants behind `loratwin estimate`, and their errors. No default run includes these.

ESTIMATES = f"{RESULTS}/estimates"


rule download_kernel_tables:
    input:
        pins=own_or_shipped("envs/aisimulate.txt"),
    output:
        folder=directory(f"{ESTIMATES}/wheel"),
    log:
        f"{LOGS}/download_kernel_tables.log",
    localrule: True  # compute nodes often have no internet
    conda:
        CONDA_ENV
    script:
        "../scripts/download_kernel_tables.py"


rule fit_estimates:
    input:
        COMPILED,
        runs=public_runs,
        paper=papers_runs,
        wheel=CONFIG.estimates.wheel or rules.download_kernel_tables.output.folder,
        lora_times=own_or_shipped("resources/lora-kernels"),
    output:
        constants=f"{ESTIMATES}/constants.json",
        kernel_errors=f"{ESTIMATES}/kernel_errors.csv",
    log:
        f"{LOGS}/fit_estimates.log",
    benchmark:
        f"{LOGS}/fit_estimates.tsv"
    conda:
        CONDA_ENV
    params:
        runs=lambda wildcards: source_digest(public_runs(wildcards)),
        code=code_of("fit_estimates.py"),
    script:
        "../scripts/fit_estimates.py"


rule table_estimates:
    input:
        COMPILED,
        runs=public_runs,
        paper=papers_runs,
    output:
        table=multiext(f"{ESTIMATES}/table_estimates", ".csv", ".md", ".tex"),
        verdicts=multiext(f"{ESTIMATES}/table_verdicts", ".csv", ".md", ".tex"),
        test_rows=multiext(f"{ESTIMATES}/table_test_rows", ".csv", ".md", ".tex"),
        figure=multiext(f"{ESTIMATES}/estimates", ".png", ".pdf", ".csv"),
    log:
        f"{LOGS}/table_estimates.log",
    conda:
        CONDA_ENV
    params:
        runs=lambda wildcards: source_digest(public_runs(wildcards)),
        code=code_of("table_estimates.py"),
    script:
        "../scripts/table_estimates.py"
