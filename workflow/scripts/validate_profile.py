from loratwin.calibrate import validate
from loratwin.files import write_text
from loratwin.measure import Measurements
from loratwin.pipeline.job import logged
from loratwin.profile import load_profile

with logged(snakemake.log[0]):
    measurements = Measurements.load(snakemake.input.measurements)
    validation = validate(load_profile(snakemake.input.profile), measurements)
    write_text(snakemake.output.validation, validation.to_csv(index=False, float_format="%.8g"))
