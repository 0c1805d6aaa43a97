import time

from loratwin.core.profile import load_profile
from loratwin.core.search.optimum import Grid
from loratwin.core.storage.files import write_text
from loratwin.core.storage.stored_tables import read_stored_table
from loratwin.core.twin import compile_now
from loratwin.measure.measurements import Measurements
from loratwin.paper.learn.examples import NULL_MODEL, Examples, null_answer, scenarios_of
from loratwin.paper.learn.model import answers, load_model
from loratwin.paper.learn.score import (
    TWIN_SEARCH,
    as_predictions,
    measured_optima,
    predict_ms,
    score_on_measured,
)
from loratwin.paper.learn.table import HEADINGS, caption, score_table
from loratwin.paper.pipeline.intermediates import read_cross_validation, read_labels
from loratwin.paper.pipeline.job import logged
from loratwin.paper.pipeline.settings import sweep_for
from loratwin.paper.pipeline.shards import scenario_count
from loratwin.paper.report.provenance import measured, simulated
from loratwin.paper.report.tables import save_table
from loratwin.paper.sweep import label_scenarios

with logged(snakemake.log[0]):
    profile = load_profile(snakemake.input.profile)
    models = {model.family: model for model in map(load_model, snakemake.input.models)}
    folder = snakemake.input.measurements
    runs = Measurements.load(folder).runs if folder else None
    optima = measured_optima(runs)
    write_text(snakemake.output.optima, optima.to_csv(index=False))
    sweep = sweep_for(profile, snakemake.params.sweep)
    labels = read_labels(snakemake.input.labels, scenario_count(sweep))
    tested, swept = scenarios_of(optima), scenarios_of(labels)
    answered = {name: answers(model, tested, profile) for name, model in models.items()}
    answered[NULL_MODEL] = [null_answer(Examples.of(labels))] * len(tested)
    times_ms = {name: predict_ms(model, swept, profile) for name, model in models.items()}

    if tested:
        cells = models["tree"].grid
        search = Grid(adapters=cells.adapters, slots=cells.slots), sweep.criterion
        compile_now()
        started_s = time.process_time()
        found = [
            label_scenarios(profile, [scenario], *search, sweep.duration_s, snakemake.params.seed)
            for scenario in tested
        ]
        times_ms[TWIN_SEARCH] = 1e3 * (time.process_time() - started_s) / len(tested)
        answered[TWIN_SEARCH] = [as_predictions(label, cells)[0] for label in found]

    on_measured, decisions = score_on_measured(answered, optima, runs)
    write_text(snakemake.output.decisions, decisions.to_csv(index=False, float_format="%.6g"))

    cross_validation = read_cross_validation(snakemake.input.cross_validation)
    seeds = read_stored_table(snakemake.input.seeds, {"against": "str", "model": "str"})
    table = score_table(snakemake.wildcards.testbed, cross_validation, on_measured, times_ms, seeds)
    sources = simulated(profile, "Twin labels: simulated"), measured(profile, "Optima: measured")
    shown = {column: heading for column, heading in HEADINGS.items() if table[column].notna().any()}
    save_table(table, snakemake.output.csv, caption(table, *sources), shown)
