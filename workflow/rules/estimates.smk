# The constants behind `loratwin estimate`, and their errors. The default run has only the errors.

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
        paper=rules.run_study.input.measurements,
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


# With the public runs, it computes the errors afresh, and adds tables of verdicts and of test rows.
rule table_estimates:
    input:
        COMPILED if CONFIG.estimates.runs else [],
        runs=CONFIG.estimates.runs or [],
        paper=rules.run_study.input.measurements,
    output:
        multiext(f"{ESTIMATES}/table_estimates", ".csv", ".md", ".tex"),
        multiext(f"{ESTIMATES}/estimates", ".png", ".pdf", ".csv"),
        expand(
            f"{ESTIMATES}/table_{{name}}.{{suffix}}",
            name=["verdicts", "test_rows"] * bool(CONFIG.estimates.runs),
            suffix=["csv", "md", "tex"],
        ),
    log:
        f"{LOGS}/table_estimates.log",
    conda:
        CONDA_ENV
    params:
        runs=CONFIG.estimates.runs and source_digest(CONFIG.estimates.runs),
        code=code_of("table_estimates.py"),
    script:
        "../scripts/table_estimates.py"
