import time

from loratwin.files import write_text
from loratwin.learn import load_model
from loratwin.learn.examples import scenarios_of
from loratwin.learn.metrics import answers
from loratwin.learn.optima import read_optima
from loratwin.learn.score import TWIN_SEARCH, as_predictions, predict_ms, score_on_measured
from loratwin.learn.table import HEADINGS, caption, score_table
from loratwin.measure.measurements import Measurements
from loratwin.pipeline.intermediates import read_cross_validation, read_labels
from loratwin.pipeline.job import logged
from loratwin.pipeline.scaled import sweep_for
from loratwin.pipeline.shards import scenario_count
from loratwin.profile import load_profile
from loratwin.report.provenance import measured, simulated
from loratwin.report.tables import save_table
from loratwin.search import Grid, label_scenarios
from loratwin.twin import compile_now

with logged(snakemake.log[0]):
    profile = load_profile(snakemake.input.profile)
    models = {model.family: model for model in map(load_model, snakemake.input.models)}
    optima = read_optima(snakemake.input.optima)
    sweep = sweep_for(profile, snakemake.params.sweep)
    labels = read_labels(snakemake.input.labels, scenario_count(sweep))
    tested, swept = scenarios_of(optima), scenarios_of(labels)
    answered = {name: answers(model, tested, profile) for name, model in models.items()}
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

    folder = snakemake.input.measurements
    runs = Measurements.load(folder).runs if folder else None
    on_measured, decisions = score_on_measured(answered, optima, runs)
    write_text(snakemake.output.decisions, decisions.to_csv(index=False, float_format="%.6g"))

    cross_validation = read_cross_validation(snakemake.input.cross_validation)
    table = score_table(snakemake.wildcards.testbed, cross_validation, on_measured, times_ms)
    sources = simulated(profile, "Twin labels: simulated"), measured(profile, "Optima: measured")
    shown = {column: heading for column, heading in HEADINGS.items() if table[column].notna().any()}
    save_table(table, snakemake.output.csv, caption(table, *sources), shown)
