import pandas as pd

from loratwin.measure.live.async_steps import separate_async_steps

COLUMNS = ["decode_tokens", "prefill_tokens", "step_ms", "entering", "after_idle"]
ONE, TWO = (1, 0, 8, 0, 0), (2, 0, 9, 0, 0)


def separated(*steps):
    table = pd.DataFrame(steps, columns=COLUMNS, dtype=float)
    pairs = table.prefill_tokens * (table.prefill_tokens.cumsum() - table.prefill_tokens / 2)
    return separate_async_steps(table.assign(context_tokens=0.0, prefill_pairs=pairs), 2048)


def own_times(*steps):
    own = separated(*steps)
    return set(zip(own.decode_tokens, own.prefill_tokens, own.step_ms, strict=True))


def test_prefill_gets_back_the_time_billed_to_the_step_before():
    around = [(1, 0, 33, 0, 0), (1, 1000, 15, 0, 0)]
    assert own_times(*[ONE] * 4, *around, *[TWO] * 4) == {(1, 0, 8), (1, 1000, 40), (2, 0, 9)}


def test_prefills_that_cannot_be_told_apart_are_left_out():
    around = [(1, 0, 33, 0, 0), (1, 1000, 40, 0, 0), (1, 600, 5, 0, 0)]
    assert own_times(*[ONE] * 4, *around, *[TWO] * 4) == {(1, 0, 8), (2, 0, 9)}


def test_chunks_of_a_long_prompt_share_their_time_and_their_pairs():
    around = [(1, 0, 33, 0, 0), (1, 2047, 90, 0, 0), (1, 2047, 99, 0, 0), (1, 1906, 26, 0, 0)]
    chunks = separated(*[ONE] * 4, *around, *[TWO] * 4).query("prefill_tokens > 0")
    assert list(chunks.step_ms) == [80] * 3
    assert list(chunks.prefill_tokens) == [2000] * 3
    assert list(chunks.prefill_pairs) == [6000**2 / 2 / 3] * 3


def test_prompt_with_a_small_last_chunk_is_left_out():
    around = [(1, 0, 33, 0, 0), (1, 2047, 90, 0, 0), (1, 100, 5, 0, 0)]
    assert own_times(*[ONE] * 4, *around, *[TWO] * 4) == {(1, 0, 8), (2, 0, 9)}


def test_prefill_on_an_idle_engine_is_left_out():
    assert own_times(*[ONE] * 4, (0, 1000, 43, 0, 1), *[ONE] * 4) == {(1, 0, 8)}


def test_no_steps_give_none():
    assert own_times() == set()
