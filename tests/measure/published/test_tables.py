import pandas as pd
import pytest
from measure.published import made_up
from measure.published.made_up import FIT, NAME, folder

from loratwin.measure import Measurements
from loratwin.measure.measurements import COLUMNS
from loratwin.measure.published import PUBLISHED_TESTBEDS, import_published


def rows(checkout, table, query):
    return getattr(import_published(checkout)[NAME], table).query(query)


def only_row(checkout, table, query):
    (row,) = rows(checkout, table, query).itertuples()
    return row


def test_run_joins_the_client_log_the_capacity_and_the_papers_twin(checkout):
    run = only_row(checkout, "runs", "split == 'fit'")
    assert (run.rates, run.ranks, run.slots, run.adapters) == ("0.4 0.2 0.1", "8 16", 2, 4)
    assert (run.offered_req_s, run.offered_tok_s) == pytest.approx((1.1, 330))
    assert (run.status, run.total_tok_s, run.asked_output_tokens) == ("ok", 300, 100)
    assert (run.p50_ttft_ms, run.p99_tpot_ms, run.preemptions) == (51, 22, 3)
    assert (run.kv_tokens, run.paper_total_tok_s) == (50_000, 333)
    assert not run.client_behind and not run.queue_full


def test_means_are_weighted_by_time_within_the_run(checkout):
    # 55 s at 2 requests, 40 s at 12, and 5 s at none.
    assert only_row(checkout, "runs", "split == 'fit'").mean_running == pytest.approx(5.9)


def test_run_under_nine_tenths_of_its_offered_tokens_is_starved(checkout):
    (folder(checkout, "fit", f"{FIT}/_2_4_16_") / "log_5.out").write_text(made_up.run_log(4, 148))
    assert only_row(checkout, "runs", "split == 'fit'").status == "starved"


def test_overloaded_run_is_flagged(checkout):
    run = only_row(checkout, "runs", "slots == 3")
    assert run.client_behind and run.queue_full and pd.isna(run.kv_tokens)


def test_refusal_is_kept_and_port_clash_is_left_out(checkout):
    runs = rows(checkout, "runs", "split == 'test'")
    assert runs[["slots", "status", "offered_req_s"]].values.tolist() == [
        [3, "starved", 90],
        [7, "no_memory", 150],
    ]
    assert rows(checkout, "capacity", "slots > 0").starts.tolist() == [True, False]


def test_running_out_of_memory_after_the_start_is_no_refusal(checkout):
    crash = "Application startup complete.\nCUDA out of memory.\n"
    (folder(checkout, "fit", f"{FIT}/_9_9_16_") / "server_err.log").write_text(crash)
    assert rows(checkout, "runs", "slots == 9").empty


def test_last_job_with_a_result_counts_even_in_the_wrong_folder(checkout):
    run = folder(checkout, "fit", f"{FIT}/_2_4_16_")
    (run / "log_10.out").write_text(made_up.run_log(adapters=3))
    (run / "log_11.out").write_text("Server terminated\n")
    assert only_row(checkout, "runs", "split == 'fit'").adapters == 3


def test_loads_leave_out_those_into_slots_at_start_up(checkout):
    load = only_row(checkout, "loads", "rank == 8 and max_rank == 16")
    assert (load.loads, load.from_cpu_ms, load.from_disk_ms) == pytest.approx((12, 7, 60))


def test_steps_are_reconstructed_without_cold_idle_loading_or_chunked_ones(checkout):
    columns = ["slots", "decode_tokens", "prefill_tokens", "context_tokens", "adapters", "steps"]
    steps = rows(checkout, "steps", "steps > 0").sort_values("step_ms")
    assert steps[[*columns, "step_ms"]].round(3).values.tolist() == [
        [0, 1, 0, 15, 0, 19, 10],
        [0, 8, 0, 120, 0, 40, 13],
        [1, 1, 0, 15, 1, 12, 14],
        [6, 1, 0, 15, 1, 19, 15],
        [6, 8, 0, 120, 4, 24, 25],
        [6, 6, 10, 100, 4, 12, 40],
    ]


def test_prompt_only_benchmark_gives_full_prefill_steps(checkout):
    path = folder(checkout, "backbone", "input/_50__100_1")
    made_up.write_benchmark(path, "--max-num-seqs=50", [(0, None, 60)] * 30, 1, prompt_tokens=1600)
    step = only_row(checkout, "steps", "step_ms > 59")
    assert (step.decode_tokens, step.prefill_tokens) == (0, 2048)


def test_batch_that_outgrows_the_kv_cache_is_left_out(checkout):
    path = folder(checkout, "backbone", "output/_2000__1_20")
    made_up.write_benchmark(path, "--max-num-seqs=2000", [(0, None, 60)] * 70, finished=4000)
    assert rows(checkout, "steps", "decode_tokens == 2000").empty


def test_client_latency_stands_in_for_a_step_log_that_is_too_long(checkout):
    path = folder(checkout, "overhead", "overhead_small/output/_8_6_8__1_20_4")
    (path / "server_out.log").write_bytes(bytes(5 * 2**20))
    step = only_row(checkout, "steps", "slots == 6")
    assert (step.decode_tokens, step.step_ms) == (8, 31)
    assert step.adapters == pytest.approx(3.6, abs=0.01)


@pytest.mark.parametrize("leading_folder", [".", "repository-main"])
def test_archive_and_cluttered_checkout_import_alike(checkout, tmp_path, leading_folder):
    archive = made_up.write_archive(checkout, tmp_path / "raw.tar.xz", leading_folder)
    for name in ("server_out.log", "arrivals.npy"):
        (folder(checkout, "fit", f"{FIT}/_2_4_16_") / name).write_bytes(b"\0")
    (folder(checkout, "fit", f"{FIT}/_2_4_16_", "other-model") / "time.npy").write_bytes(b"\0")
    packed, unpacked = import_published(archive), import_published(checkout)
    assert tuple(packed) == PUBLISHED_TESTBEDS
    for table in COLUMNS:
        pd.testing.assert_frame_equal(getattr(packed[NAME], table), getattr(unpacked[NAME], table))


def test_import_survives_saving_and_loading(checkout, tmp_path):
    imported = import_published(checkout)[NAME]
    imported.save(tmp_path / "saved")
    loaded = Measurements.load(tmp_path / "saved")
    assert loaded.testbed == imported.testbed
    for table in COLUMNS:
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(imported, table))
