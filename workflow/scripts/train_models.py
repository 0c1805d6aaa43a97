import json

from loratwin.core.profile import load_profile
from loratwin.core.storage.files import write_text
from loratwin.paper.learn.examples import scenarios_of
from loratwin.paper.learn.model import Cells
from loratwin.paper.learn.score import read_optima
from loratwin.paper.learn.train import train
from loratwin.paper.pipeline.intermediates import read_labels
from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.settings import sweep_for
from loratwin.paper.pipeline.shards import scenario_count

with logged(snakemake.log[0]):
    profile = load_profile(snakemake.input.profile)
    sweep = sweep_for(profile, snakemake.params.sweep)
    shipped = read_optima(snakemake.input.shipped, snakemake.wildcards.testbed)
    trained = train(
        read_labels(snakemake.input.labels, scenario_count(sweep)),
        profile,
        Cells.of(sweep.adapters, sweep.slots),
        held_out={*scenarios_of(shipped), *scenarios_of(read_optima(snakemake.input.optima))},
        folds=snakemake.params.folds,
        seed=snakemake.params.seed,
    )
    for name, model in trained.models.items():
        model.save(snakemake.output[name])
    for name in ("cross_validation", "tree_sizes"):
        write_text(
            snakemake.output[name], getattr(trained, name).to_csv(index=False, float_format="%.6g")
        )
    write_text(snakemake.output.settings, json.dumps(trained.settings, indent=2) + "\n")
