from loratwin.core.profile import load_profile
from loratwin.core.storage.files import write_text
from loratwin.measure import Measurements
from loratwin.measure.calibrate import validate
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    measurements = Measurements.load(snakemake.input.measurements)
    validation = validate(load_profile(snakemake.input.profile), measurements)
    write_text(snakemake.output.validation, validation.to_csv(index=False, float_format="%.8g"))
