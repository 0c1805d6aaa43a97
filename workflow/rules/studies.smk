# Each study is a file with `run(context)`, and a target. The user's own are those in studies/.

SHIPPED_STUDIES = ["general", "placement", "atlas", "heuristics", "headroom", "memory_estimate"] + [
    f"study_{name}"
    for name in (
        *("criterion", "fidelity", "analytic", "eviction", "pool", "scheduling"),
        *("online", "compression", "offload", "calibration", "lengths", "prefix", "routing"),
        "families",
    )
]
STUDIES = list(dict.fromkeys([*SHIPPED_STUDIES, *OWN_STUDIES]))
DEFAULT_STUDIES = STUDIES if CONFIG.studies.in_default_run else list(OWN_STUDIES)
STUDIED = CONFIG.studies.testbed and CONFIG.testbed(CONFIG.studies.testbed)


rule run_study:
    input:
        rules.compile_mechanisms.output,
        profiles=[study_profile(name) for name in PUBLISHED_TESTBEDS],
        measurements=[summaries(name) for name in PUBLISHED_TESTBEDS],
        own_profile=PROFILE.format(testbed=STUDIED.name) if STUDIED else [],
        trace=STUDIED.trace.files if STUDIED and STUDIED.trace else [],
    output:
        **study_files(),
    log:
        f"{LOGS}/studies/{{study}}.log",
    benchmark:
        f"{LOGS}/studies/{{study}}.tsv"
    wildcard_constraints:
        study=any_of(set(STUDIES) - {"general"}),
    priority: LONG_JOB
    conda:
        CONDA_ENV
    params:
        source=lambda wildcards: str(study_source(wildcards.study)),
        settings=CONFIG.studies.model_dump(),
        trace=STUDIED and STUDIED.model_dump(mode="json")["trace"],
        seed=CONFIG.seed,
        code=lambda wildcards: code_of("run_study.py") + code_digest(study_source(wildcards.study)),
    script:
        "../scripts/run_study.py"


for study in (name for name in STUDIES if name != "general" or name in OWN_STUDIES):

    rule:
        name:
            study
        input:
            expand(rules.run_study.output, study=study),


rule studies:
    input:
        expand(rules.run_study.output, study=STUDIES),
