from loratwin.calibrate import calibrate
from loratwin.measure import Measurements
from loratwin.pipeline.job import logged

with logged(snakemake.log[0]):
    calibrate(Measurements.load(snakemake.input.measurements)).save(snakemake.output.profile)
