# One model for every set-up: a sweep in shards, then the training and its test.

GENERAL_SHARDS = CONFIG.general.shards


rule label_general:
    input:
        COMPILED,
    output:
        labels=f"{RESULTS}/studies/general/{{shard}}.csv",
    log:
        f"{LOGS}/studies/general_{{shard}}.log",
    benchmark:
        f"{LOGS}/studies/general_{{shard}}.tsv"
    priority: LONG_JOB
    conda:
        CONDA_ENV
    params:
        first=lambda wildcards: GENERAL_SHARDS[int(wildcards.shard)].start,
        stop=lambda wildcards: GENERAL_SHARDS[int(wildcards.shard)].stop,
        seed=CONFIG.seed,
        code=code_of("label_general.py"),
    script:
        "../scripts/label_general.py"


rule train_general:
    input:
        COMPILED,
        profiles=rules.run_study.input.profiles,
        measurements=rules.run_study.input.measurements,
        shards=expand(rules.label_general.output.labels, shard=range(len(GENERAL_SHARDS))),
    output:
        **study_files(),
        words=f"{STUDY}_rules.md",
    log:
        f"{LOGS}/studies/{{study}}.log",
    benchmark:
        f"{LOGS}/studies/{{study}}.tsv"
    wildcard_constraints:
        study="general",
    priority: LONG_JOB
    conda:
        CONDA_ENV
    params:
        general=CONFIG.general.model_dump(),
        settings=CONFIG.studies.model_dump(),
        seed=CONFIG.seed,
        code=code_of("train_general.py"),
    script:
        "../scripts/train_general.py"


rule general:
    input:
        expand(rules.train_general.output, study="general"),
