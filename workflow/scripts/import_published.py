from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.measure.published import import_published
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    imported = import_published(snakemake.input.source)
    for folder in map(Path, snakemake.output.folders):
        if folder.name not in imported:
            raise InputError(f"{snakemake.input.source} has no runs of {folder.name}.")
        imported[folder.name].save(folder)
