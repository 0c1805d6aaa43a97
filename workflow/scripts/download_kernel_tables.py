from pathlib import Path

from loratwin.measure.fit_estimates.constants import download_wheel
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    download_wheel(Path(snakemake.input.pins), Path(snakemake.output.folder))
