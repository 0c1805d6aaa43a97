from loratwin.core.storage.files import write_text
from loratwin.measure.measurements import Measurements
from loratwin.paper.learn.score import measured_optima, read_optima
from loratwin.paper.pipeline.job import logged

with logged(snakemake.log[0]):
    optima = shipped = read_optima(snakemake.input.shipped, snakemake.wildcards.testbed)
    if snakemake.input.measurements:
        optima = measured_optima(Measurements.load(snakemake.input.measurements).runs)
        print(f"{len(shipped.merge(optima))} of {len(shipped)} shipped optima were reproduced.")
    write_text(snakemake.output.optima, optima.to_csv(index=False))
