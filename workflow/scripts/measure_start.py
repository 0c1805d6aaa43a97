from pathlib import Path

from loratwin.measure.live import ProfilingSettings, measure_start
from loratwin.pipeline.job import logged

with logged(snakemake.log[0]):
    settings = ProfilingSettings.model_validate_json(snakemake.params.settings)
    measure_start(settings, snakemake.wildcards.start, Path(snakemake.output.result).parent)
