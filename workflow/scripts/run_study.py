import sys
from importlib import util
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.paper.pipeline.job import logged
from loratwin.paper.studies.study import Context, Finding

with logged(snakemake.log[0]):
    given, params = snakemake.input, snakemake.params
    context = Context.load(given.profiles, given.measurements, params.settings, params.seed)
    context = context.on_testbed(given.own_profile, params.trace)
    spec = util.spec_from_file_location(f"study_{Path(params.source).stem}", params.source)
    study = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(study)
    if not (hasattr(study, "run") and isinstance(finding := study.run(context), Finding)):
        raise InputError(f"{params.source} needs a function run(context) that returns a Finding.")
    finding.save(snakemake.output.figure, snakemake.output.table)
