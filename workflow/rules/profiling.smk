# A testbed measured on a live vLLM server. Included only when the run measures one.

import math

from loratwin.measure.live import describe_plan, plan_starts, requested_gib
from loratwin.paper.pipeline.profiling import (
    builds_for_this_node,
    measures_on_this_node,
    unfinished_starts,
    work_folder,
)

PROFILING = CONFIG.profiling
PROFILING_LOGS = f"{LOGS}/{PROFILING.name}"
WORK = str(work_folder(PROFILING, CONFIG.results))
STARTS = {start.name: start for start in plan_starts(PROFILING)}
# The longest that the server may take to come up, and twice the estimate.
LIMITS_MIN = {
    name: math.ceil((PROFILING.start_timeout_s + 2 * start.estimated_s) / 60)
    for name, start in STARTS.items()
}
UNFINISHED = unfinished_starts(PROFILING, CONFIG.results)

if UNFINISHED and workflow.is_main_process:
    print(describe_plan(PROFILING), file=sys.stderr)
    print(
        f"Starts left to measure: {len(UNFINISHED)} of {len(STARTS)}. "
        "To leave them out, add --config measure=false.",
        file=sys.stderr,
    )


rule check_node:
    log:
        f"{PROFILING_LOGS}/check_node.log",
    conda:
        CONDA_ENV
    resources:
        gpu=PROFILING.gpus,
        nodes=1,
        mem_mb=1024 * requested_gib(PROFILING),
    params:
        settings=PROFILING.model_dump_json(),
        work=WORK,
    script:
        "../scripts/check_node.py"


rule build_vllm:
    output:
        # The environment is cached elsewhere, so look for it whenever something is left to measure.
        temp(touch(f"{WORK}/vllm_built.flag")),
    log:
        f"{PROFILING_LOGS}/build_vllm.log",
    localrule: True  # compute nodes often have no internet
    conda:
        CONDA_ENV
    params:
        settings=PROFILING.model_dump_json(),
        checks_node=lambda _: builds_for_this_node(workflow),
    script:
        "../scripts/build_vllm.py"


rule measure_start:
    input:
        [] if PROFILING.vllm else rules.build_vllm.output,
    output:
        result=f"{WORK}/{{start}}.json",
    log:
        f"{PROFILING_LOGS}/measure_{{start}}.log",
    # No rule makes a finished start, so neither new code nor --forceall repeats it.
    wildcard_constraints:
        start=any_of(UNFINISHED),
    conda:
        CONDA_ENV
    # On one machine it takes every core, since any other job would disturb its timings.
    threads: (workflow.local_exec and workflow.resource_settings.cores) or 8
    resources:
        gpu=PROFILING.gpus,
        nodes=1,  # or Slurm may take a server's GPUs from several nodes
        mem_mb=lambda wildcards: 1024 * requested_gib(PROFILING, STARTS[wildcards.start]),
        runtime=lambda wildcards: LIMITS_MIN[wildcards.start],
    params:
        settings=PROFILING.model_dump_json(),
        # A cluster job has the memory for its own start only.
        checks_all_starts=lambda _: measures_on_this_node(workflow),
    script:
        "../scripts/measure_start.py"


rule collect_measurements:
    input:
        results=expand(f"{WORK}/{{start}}.json", start=STARTS),
    output:
        folder=directory(COLLECTED),
    log:
        f"{PROFILING_LOGS}/collect_measurements.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        settings=PROFILING.model_dump_json(),
        code=code_of("collect_measurements.py"),
    script:
        "../scripts/collect_measurements.py"


rule measure:
    input:
        COLLECTED,
