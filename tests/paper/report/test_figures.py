from dataclasses import replace

import pandas as pd
import pytest

from loratwin.paper.report.costs import (
    compute_cost_data,
    draw_compute_cost,
    draw_loading_cost,
    draw_memory_cost,
    loading_cost_data,
    memory_cost_data,
)
from loratwin.paper.report.throughput import draw_throughput, throughput_data
from loratwin.paper.report.twin_against_real import draw_twin_against_real, twin_against_real_data

pytestmark = pytest.mark.usefixtures("drawn_once")
every_figure = pytest.mark.parametrize(
    "draw",
    [
        draw_throughput,
        draw_memory_cost,
        draw_compute_cost,
        draw_loading_cost,
        draw_twin_against_real,
    ],
)


@pytest.fixture
def with_published(inputs, published):
    """The lines are simulated for as long as the runs are said to have lasted."""
    measurements = published[inputs.profile.name]
    runs = measurements.runs.assign(duration_s=60.0)
    return replace(inputs, measurements=replace(measurements, runs=runs))


def drawn_sources(draw, inputs, folder):
    draw(inputs, folder / "fig.pdf")
    return set(pd.read_csv(folder / "fig.csv")["source"])


@every_figure
def test_measurements_are_drawn_when_present(draw, with_published, tmp_path):
    inputs = replace(with_published, all_ranks=[8, 16])
    assert drawn_sources(draw, inputs, tmp_path) == {"simulated", "measured"}


@every_figure
def test_small_testbed_without_measurements_gets_lines_alone(draw, inputs, tmp_path):
    profile = inputs.profile
    engine = profile.engine.model_copy(update={"max_model_len": 2048, "max_sequences": 4})
    memory = profile.memory.model_copy(update={"kv_tokens_without_slots": 6000})
    small = replace(
        inputs,
        profile=profile.model_copy(update={"engine": engine, "memory": memory}),
        ranks=[8],
        all_ranks=[8, 512],  # the second never starts
        slots=2,
        adapters=6,
        all_adapters=[1, 2, 6],
        all_slots=[1, 3],
    )
    assert drawn_sources(draw, small, tmp_path) == {"simulated"}


def test_star_marks_the_best_point_that_does_not_starve(inputs):
    data = throughput_data(replace(inputs, duration_s=300))
    assert data["panel"].nunique() == 4
    assert set(data["status"]) == {"ok", "starved"}
    for _, curve in data.groupby(["panel", "series"]):
        serving = curve[curve["status"] == "ok"]
        assert list(curve.index[curve["best"]]) == list(serving.nlargest(1, "total_tok_s").index)


def test_slots_shrink_the_batch_until_vllm_would_refuse(inputs):
    for _, line in memory_cost_data(replace(inputs, all_ranks=[32])).groupby("series"):
        assert line["kv_tokens"].is_monotonic_decreasing
        assert line["kv_tokens"].min() >= inputs.profile.engine.max_model_len
        assert line["mean_running"].iloc[-1] < line["mean_running"].iloc[0]


def test_every_step_with_adapters_is_slower_than_one_without_lora(inputs):
    plain, *others = compute_cost_data(inputs)["step_ms"]
    assert min(others) > plain


def test_loading_counts_most_for_short_requests_and_from_disk(inputs):
    shares = loading_cost_data(inputs).set_index(["series", "tier", "rank"])["share_pct"]
    assert shares["23/27 tokens", "disk", 8] > shares["23/27 tokens", "CPU memory", 8]
    assert shares["23/27 tokens", "disk", 8] > shares["423/357 tokens", "disk", 8] > 0


def test_twin_is_drawn_at_the_nearest_measured_size_and_says_what_it_was_fitted_on(with_published):
    data = twin_against_real_data(replace(with_published, adapters=60))
    assert set(data["adapters"]) == {64}
    points = data[data["source"] == "measured"]
    assert list(points["series"].str.endswith("*")) == list(points["split"] == "fit")
