# Rebuilds the study: profiles, the sweep, the models, and every figure and table.
# A project from `loratwin init` includes this file, as `loratwin.WORKFLOW`.

from pathlib import Path

from snakemake.utils import min_version

min_version("9.0")

ROOT = Path(str(workflow.current_basedir))

# The config beside this file holds the defaults, and a project's own goes over it.
for path in dict.fromkeys([ROOT / "config.yaml", Path.cwd() / "config.yaml"]):

    configfile: str(path)


report: "workflow/captions/workflow.rst"


include: "workflow/rules/common.smk"


if PUBLISHED:

    include: "workflow/rules/published.smk"


if CONFIG.measure:

    include: "workflow/rules/profiling.smk"


include: "workflow/rules/profiles.smk"
include: "workflow/rules/sweep.smk"
include: "workflow/rules/learn.smk"
include: "workflow/rules/figures.smk"
include: "workflow/rules/studies.smk"
include: "workflow/rules/general.smk"
include: "workflow/rules/estimates.smk"
include: "workflow/rules/finish.smk"


onstart:
    write_record(CONFIG, Path(workflow.basedir))


rule all:
    default_target: True
    input:
        rules.paper.input,
        expand(rules.run_study.output, study=DEFAULT_STUDIES),
        rules.table_estimates.output,
        rules.notebooks.input,
        rules.check_reproduced.output,
