# The best cell of every scenario, found with the twin.


rule compile_twin:
    output:
        touch(COMPILED),
    log:
        f"{LOGS}/compile_twin.log",
    conda:
        CONDA_ENV
    params:
        code=code_of("compile_twin.py"),
    script:
        "../scripts/compile_twin.py"


use rule compile_twin as compile_mechanisms with:
    input:
        COMPILED,
    output:
        touch(f"{RESULTS}/mechanisms_compiled.flag"),
    log:
        f"{LOGS}/compile_mechanisms.log",


rule sweep_shard:
    input:
        COMPILED,
        profile=PROFILE,
    output:
        labels=f"{TESTBED}/sweep/{{shard}}.csv",
    log:
        f"{TESTBED_LOGS}/sweep_{{shard}}.log",
    benchmark:
        f"{TESTBED_LOGS}/sweep_{{shard}}.tsv"
    priority: LONG_JOB
    conda:
        CONDA_ENV
    params:
        sweep=sweep_json,
        seed=CONFIG.seed,
        code=code_of("sweep_shard.py"),
    script:
        "../scripts/sweep_shard.py"


rule gather_labels:
    input:
        shards=lambda wildcards: expand(
            rules.sweep_shard.output.labels,
            testbed=wildcards.testbed,
            shard=range(settings(wildcards).sweep.shard_count),
        ),
        profile=PROFILE,
    output:
        labels=in_report(LABELS, "labels", "Sweep"),
    log:
        f"{TESTBED_LOGS}/gather_labels.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        sweep=sweep_json,
        code=code_of("gather_labels.py"),
    script:
        "../scripts/gather_labels.py"


rule sweep:
    input:
        for_testbeds(LABELS),
