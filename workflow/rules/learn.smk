# Models trained on the twin's labels, the compressed tree, and their scores.

MODEL_FILES = {
    name: f"{TESTBED}/models/{name}.json"
    for name in ("linear", "ridge", "bayesian_ridge", "pls", "rulefit", "figs", "forest", "tree")
}


rule train_models:
    input:
        labels=LABELS,
        profile=PROFILE,
        measurements=like_measurements,
    output:
        **MODEL_FILES,
        cross_validation=f"{TESTBED}/training/cross_validation.csv",
        tree_sizes=f"{TESTBED}/training/tree_sizes.csv",
        seeds=f"{TESTBED}/training/seeds.csv",
        settings=f"{TESTBED}/training/settings.json",
    log:
        f"{TESTBED_LOGS}/train_models.log",
    benchmark:
        f"{TESTBED_LOGS}/train_models.tsv"
    priority: LONG_JOB
    conda:
        CONDA_ENV
    params:
        sweep=sweep_json,
        learn=CONFIG.learn.model_dump(),
        seed=CONFIG.seed,
        code=code_of("train_models.py"),
    script:
        "../scripts/train_models.py"


rule score_models:
    input:
        COMPILED,
        models=list(MODEL_FILES.values()),
        cross_validation=rules.train_models.output.cross_validation,
        labels=LABELS,
        profile=PROFILE,
        seeds=rules.train_models.output.seeds,
        measurements=like_measurements,
    output:
        **table_files("table2", "Models"),
        decisions=f"{TESTBED}/decisions.csv",
        optima=f"{TESTBED}/measured_optima.csv",
    log:
        f"{TESTBED_LOGS}/score_models.log",
    conda:
        CONDA_ENV
    params:
        sweep=sweep_json,
        seed=CONFIG.seed,
        code=code_of("score_models.py"),
    script:
        "../scripts/score_models.py"


rule draw_fig8:
    input:
        tree=MODEL_FILES["tree"],
        tree_sizes=rules.train_models.output.tree_sizes,
        cross_validation=rules.train_models.output.cross_validation,
        profile=PROFILE,
    output:
        **figure_files("fig8", "Models"),
        words=in_report(f"{TESTBED}/figures/fig8_rules.md", "fig8_rules", "Models"),
        sizes=list(figure_files("fig8_sizes", "Models").values()),
    log:
        f"{TESTBED_LOGS}/fig8.log",
    conda:
        CONDA_ENV
    params:
        code=code_of("fig8.py"),
    script:
        "../scripts/fig8.py"


rule fig8:
    input:
        for_testbeds(rules.draw_fig8.output),


rule table2:
    input:
        for_testbeds(rules.score_models.output),
