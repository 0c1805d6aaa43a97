import json

from loratwin.core.profile import load_profile
from loratwin.core.storage.files import write_text
from loratwin.measure import Measurements
from loratwin.paper.learn.examples import scenarios_of
from loratwin.paper.learn.model import Cells
from loratwin.paper.learn.score import measured_optima
from loratwin.paper.learn.table import seed_table
from loratwin.paper.learn.train import train
from loratwin.paper.pipeline.intermediates import read_labels
from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.settings import sweep_for
from loratwin.paper.pipeline.shards import scenario_count

with logged(snakemake.log[0]):
    profile = load_profile(snakemake.input.profile)
    sweep = sweep_for(profile, snakemake.params.sweep)
    folder = snakemake.input.measurements
    optima = measured_optima(Measurements.load(folder).runs if folder else None)
    trained = train(
        read_labels(snakemake.input.labels, scenario_count(sweep)),
        profile,
        Cells.of(sweep.adapters, sweep.slots),
        held_out=scenarios_of(optima),
        seed=snakemake.params.seed,
        **snakemake.params.learn,
    )
    for name, model in trained.models.items():
        model.save(snakemake.output[name])
    tables = trained._asdict() | {"seeds": seed_table(trained.repeats, optima, profile)}
    for name in ("cross_validation", "tree_sizes", "seeds"):
        write_text(snakemake.output[name], tables[name].to_csv(index=False, float_format="%.6g"))
    write_text(snakemake.output.settings, json.dumps(trained.settings, indent=2) + "\n")
