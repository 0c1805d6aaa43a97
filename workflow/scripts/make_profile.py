from loratwin.core.estimate import estimate_profile
from loratwin.core.estimate.budget import require_start
from loratwin.core.profile import load_profile
from loratwin.measure import Measurements
from loratwin.measure.calibrate import calibrate
from loratwin.measure.calibrate.validation import describe_errors
from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.trace import TraceSettings, with_lengths_of

with logged(snakemake.log[0]):
    settings = snakemake.params.settings
    if snakemake.rule == "calibrate":
        profile = calibrate(Measurements.load(snakemake.input.measurements))
    elif settings["estimate"]:
        profile = estimate_profile(**settings["estimate"])
        require_start(profile)
        profile = profile.model_copy(update={"name": snakemake.wildcards.testbed})
    else:
        profile = load_profile(snakemake.input.stored)
    if settings["trace"]:
        profile = with_lengths_of(TraceSettings(**settings["trace"]), profile)
    profile.save(snakemake.output.profile)
if snakemake.rule == "calibrate":
    print(describe_errors(profile))
