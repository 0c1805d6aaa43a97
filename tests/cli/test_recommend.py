from support.toy import LLAMA

ASK = f"recommend --profile {LLAMA} --json"


def test_answer_serves_its_traffic_and_comes_with_flags(loratwin):
    answer = loratwin(f"{ASK} --rates 0.4,0.05,0.0125 --ranks 8,12").json
    assert answer["status"] == "ok"
    assert answer["vllm_flags"].endswith(
        f"--max-loras {answer['slots']} --max-cpu-loras {answer['adapters']} --max-lora-rank 16"
    )


def test_long_wait_gets_a_warning(loratwin):
    finished = loratwin(f"{ASK} --rates 0.1,0.05 --ranks 32 --paper-rule")
    assert finished.json["p99_ttft_ms"] > 5000
    assert "Warning: p99 TTFT" in finished.err


def test_hot_high_rank_adapters_get_a_small_cell_and_a_warning(loratwin):
    finished = loratwin(f"{ASK} --rates 6 --ranks 128")
    assert finished.json["adapters"] < 16
    assert "Outside the calibrated range: rank 128" in finished.err


def test_traffic_that_no_cell_serves_is_an_error(loratwin):
    finished = loratwin(f"{ASK} --rates 200 --ranks 8")
    assert finished.code == 2
    assert "cannot serve even one adapter" in finished.err
