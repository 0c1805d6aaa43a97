# What follows the paper's results: the notebooks, and the check against results/expected.


rule paper:
    input:
        [getattr(rules, figure).input for figure in FIGURES],
        rules.fig8.input,
        rules.table1.input,
        rules.table2.input,


rule run_notebook:
    input:
        COMPILED,
        results=lambda wildcards: rules.paper.input if wildcards.notebook == "results" else [],
        notebook=lambda wildcards: own_or_shipped(f"notebooks/{wildcards.notebook}.ipynb"),
    output:
        notebook=f"{RESULTS}/notebooks/{{notebook}}.ipynb",
        html=report(
            f"{RESULTS}/notebooks/{{notebook}}.html",
            caption="../captions/notebook.rst",
            category="Notebooks",
            labels={"notebook": "{notebook}"},
        ),
    log:
        f"{LOGS}/notebook_{{notebook}}.log",
    conda:
        CONDA_ENV
    params:
        code=code_of("run_notebook.py", "loratwin.search", "loratwin.learn"),
        profiles=source_digest(SHIPPED_FOLDER),
    script:
        "../scripts/run_notebook.py"


rule notebooks:
    input:
        expand(rules.run_notebook.output, notebook=["twin", "results"]),


rule snapshot:
    input:
        for_testbeds([f"{TESTBED}/{extract.source}" for extract in EXTRACTS.values()]),
        expand(rules.run_study.output, study=DEFAULT_STUDIES),
    output:
        folder=directory(f"{RESULTS}/snapshot"),
    log:
        f"{LOGS}/snapshot.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        settings=json.dumps(deciding_settings(CONFIG, DEFAULT_STUDIES)),
        code=code_of("take_snapshot.py"),
    script:
        "../scripts/take_snapshot.py"


rule check_reproduced:
    input:
        # Not read, but they make this the last job, so that its verdict ends the output.
        rules.paper.input,
        rules.notebooks.input,
        rules.table_estimates.output,
        imported=[summaries(name) for name in PUBLISHED],
        snapshot=rules.snapshot.output.folder,
    output:
        verdict=report(
            f"{RESULTS}/reproduced.md",
            caption="../captions/reproduced.rst",
            category="Reproduction",
            labels={"result": "verdict"},
        ),
    log:
        f"{LOGS}/check_reproduced.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        expected=str(EXPECTED),
        shipped=[str(own_or_shipped(f"resources/{name}")) for name in PUBLISHED],
        is_required=CONFIG.require_reproduced,
        digest=source_digest(EXPECTED),
        code=code_of("check_reproduced.py"),
    script:
        "../scripts/check_reproduced.py"
