from pathlib import Path

from loratwin.measure.environments import ensure_environment
from loratwin.measure.live import ProfilingSettings, check_remaining
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    settings = ProfilingSettings.model_validate_json(snakemake.params.settings)
    if snakemake.params.checks_node:
        check_remaining(settings, Path(snakemake.output[0]).parent)
    print(ensure_environment(f"server-{settings.device}"))
