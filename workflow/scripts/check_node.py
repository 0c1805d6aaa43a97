from pathlib import Path

from loratwin.measure.live import ProfilingSettings, report_node
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    settings = ProfilingSettings.model_validate_json(snakemake.params.settings)
    report_node(settings, Path(snakemake.params.work))
print(Path(snakemake.log[0]).read_text(encoding="utf-8"), end="")
