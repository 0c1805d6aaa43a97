# The paper's figures and its table of the twin's error. learn.smk has fig8 and table2.

# The function that draws each.
FIGURES = {
    "fig1": "loratwin.paper.report.throughput.draw_throughput",
    "fig2": "loratwin.paper.report.costs.draw_memory_cost",
    "fig3": "loratwin.paper.report.costs.draw_compute_cost",
    "fig4": "loratwin.paper.report.costs.draw_loading_cost",
    "fig7": "loratwin.paper.report.twin_against_real.draw_twin_against_real",
}

for figure, function in FIGURES.items():
    files = figure_files(figure, "Twin against real" if figure == "fig7" else "Costs of adapters")

    rule:
        name:
            f"draw_{figure}"
        input:
            [] if figure == "fig3" else COMPILED,  # fig3 simulates nothing
            profile=PROFILE,
            measurements=like_measurements,
        output:
            **files,
        log:
            f"{TESTBED_LOGS}/{figure}.log",
        conda:
            CONDA_ENV
        params:
            view=view,
            function=function,
            code=code_of("draw_figure.py", function),
        script:
            "../scripts/draw_figure.py"

    rule:
        name:
            figure
        input:
            for_testbeds(list(map(str, files.values()))),


rule write_table1:
    input:
        COMPILED,
        profile=PROFILE,
        validation=lambda wildcards: VALIDATION if measurements(wildcards) else [],
    output:
        **table_files("table1", "Twin against real"),
    log:
        f"{TESTBED_LOGS}/table1.log",
    conda:
        CONDA_ENV
    params:
        view=view,
        code=code_of("table1.py"),
    script:
        "../scripts/table1.py"


rule table1:
    input:
        for_testbeds(rules.write_table1.output),
