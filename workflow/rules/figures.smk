# The paper's figures and its table of the twin's error. learn.smk has fig8 and table2.


rule draw_fig1:
    input:
        COMPILED,
        profile=PROFILE,
        measurements=measurements,
    output:
        **figure_files("fig1", "Costs of adapters"),
    log:
        f"{TESTBED_LOGS}/fig1.log",
    conda:
        CONDA_ENV
    params:
        view=view,
        code=code_of("fig1.py"),
    script:
        "../scripts/fig1.py"


rule draw_fig2:
    input:
        COMPILED,
        profile=PROFILE,
        measurements=measurements,
    output:
        **figure_files("fig2", "Costs of adapters"),
    log:
        f"{TESTBED_LOGS}/fig2.log",
    conda:
        CONDA_ENV
    params:
        view=view,
        code=code_of("fig2.py"),
    script:
        "../scripts/fig2.py"


rule draw_fig3:
    input:
        profile=PROFILE,
        measurements=measurements,
    output:
        **figure_files("fig3", "Costs of adapters"),
    log:
        f"{TESTBED_LOGS}/fig3.log",
    conda:
        CONDA_ENV
    params:
        view=view,
        code=code_of("fig3.py"),
    script:
        "../scripts/fig3.py"


rule draw_fig4:
    input:
        COMPILED,
        profile=PROFILE,
        measurements=measurements,
    output:
        **figure_files("fig4", "Costs of adapters"),
    log:
        f"{TESTBED_LOGS}/fig4.log",
    conda:
        CONDA_ENV
    params:
        view=view,
        code=code_of("fig4.py"),
    script:
        "../scripts/fig4.py"


rule draw_fig7:
    input:
        COMPILED,
        profile=PROFILE,
        measurements=measurements,
    output:
        **figure_files("fig7", "Twin against real"),
    log:
        f"{TESTBED_LOGS}/fig7.log",
    conda:
        CONDA_ENV
    params:
        view=view,
        code=code_of("fig7.py"),
    script:
        "../scripts/fig7.py"


rule write_table1:
    input:
        COMPILED,
        profile=PROFILE,
        validation=validation,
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


rule fig1:
    input:
        for_testbeds(rules.draw_fig1.output),


rule fig2:
    input:
        for_testbeds(rules.draw_fig2.output),


rule fig3:
    input:
        for_testbeds(rules.draw_fig3.output),


rule fig4:
    input:
        for_testbeds(rules.draw_fig4.output),


rule fig7:
    input:
        for_testbeds(rules.draw_fig7.output),


rule table1:
    input:
        for_testbeds(rules.write_table1.output),
