from importlib import import_module

from loratwin.measure import Measurements
from loratwin.pipeline.job import logged
from loratwin.profile import load_profile
from loratwin.studies.frame import Context

with logged(snakemake.log[0]):
    settings, seed = snakemake.params.settings, snakemake.params.seed
    measured = map(Measurements.load, snakemake.input.measurements)
    context = Context(
        *map(load_profile, snakemake.input.profiles),
        measurements={each.testbed.name: each for each in measured},
        seeds=tuple(range(seed, seed + settings["seeds"])),
        duration_s=settings["duration_s"],
        scenarios=settings["scenarios"],
    )
    finding = import_module(snakemake.params.module).run(context)
    finding.save(snakemake.output.figure, snakemake.output.table)
