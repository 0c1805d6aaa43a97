from pathlib import Path

from loratwin.measure.live import ProfilingSettings, check_remaining, measure_start
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    settings = ProfilingSettings.model_validate_json(snakemake.params.settings)
    work = Path(snakemake.output.result).parent
    if snakemake.params.checks_all_starts:
        check_remaining(settings, work)
    measure_start(settings, snakemake.wildcards.start, work)
