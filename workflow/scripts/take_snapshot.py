import json
from pathlib import Path

from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.snapshot import take_snapshot

with logged(snakemake.log[0]):
    folder = Path(snakemake.output.folder)
    take_snapshot(folder.parent, json.loads(snakemake.params.settings), folder)
