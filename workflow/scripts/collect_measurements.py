from pathlib import Path

from loratwin.measure.live import ProfilingSettings, collect
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    settings = ProfilingSettings.model_validate_json(snakemake.params.settings)
    collect(settings, Path(snakemake.input.results[0]).parent).save(snakemake.output.folder)
