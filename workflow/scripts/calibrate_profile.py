from loratwin.measure import Measurements
from loratwin.measure.calibrate import calibrate
from loratwin.measure.calibrate.validation import describe_errors
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    profile = calibrate(Measurements.load(snakemake.input.measurements))
    profile.save(snakemake.output.profile)
print(describe_errors(profile))
