# Evidence and studies. Each is a file of loratwin.paper.studies, and a target of the name given here.

NEED_PUBLISHED = ("heuristics", "headroom", "memory_estimate")
STUDY_MODULES = {name: name for name in ("placement", "atlas", *NEED_PUBLISHED)}
STUDY_MODULES |= {
    f"study_{name}": name
    for name in (
        *("criterion", "fidelity", "analytic", "eviction", "pool", "scheduling"),
        *("online", "compression", "offload", "calibration", "lengths", "prefix", "routing"),
    )
}
STUDIES = ["general", *(name for name in STUDY_MODULES if PUBLISHED or name not in NEED_PUBLISHED)]


rule run_study:
    input:
        rules.compile_mechanisms.output,
        profiles=[study_profile(name) for name in PUBLISHED_TESTBEDS],
        measurements=[f"{IMPORTED}/{name}" for name in PUBLISHED],
    output:
        **study_files(),
    log:
        f"{LOGS}/studies/{{study}}.log",
    benchmark:
        f"{LOGS}/studies/{{study}}.tsv"
    wildcard_constraints:
        study=any_of(STUDY_MODULES),
    priority: LONG_JOB
    conda:
        CONDA_ENV
    params:
        module=lambda wildcards: f"loratwin.paper.studies.{STUDY_MODULES[wildcards.study]}",
        settings=CONFIG.studies.model_dump(),
        seed=CONFIG.seed,
        code=lambda wildcards: code_of(
            "run_study.py", f"loratwin.paper.studies.{STUDY_MODULES[wildcards.study]}"
        ),
    script:
        "../scripts/run_study.py"


for study in STUDY_MODULES:

    rule:
        name:
            study
        input:
            expand(rules.run_study.output, study=study),


rule studies:
    input:
        expand(rules.run_study.output, study=STUDIES),


DEFAULT_STUDIES = rules.studies.input if CONFIG.studies.in_default_run else []
