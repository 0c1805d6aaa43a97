import pandas as pd

from loratwin.measure.live.async_steps import separate_async_steps

COLUMNS = ["decode_tokens", "prefill_tokens", "step_ms", "entering", "after_idle"]
ONE, TWO = (1, 0, 8, 0, 0), (2, 0, 9, 0, 0)


def own_times(*steps):
    own = separate_async_steps(pd.DataFrame(steps, columns=COLUMNS, dtype=float))
    return set(zip(own.decode_tokens, own.prefill_tokens, own.step_ms, strict=True))


def test_prefill_gets_back_the_time_billed_to_the_step_before():
    around = [(1, 0, 33, 0, 0), (1, 1000, 15, 0, 0)]
    assert own_times(*[ONE] * 4, *around, *[TWO] * 4) == {(1, 0, 8), (1, 1000, 40), (2, 0, 9)}


def test_prefills_that_cannot_be_told_apart_are_left_out():
    around = [(1, 0, 33, 0, 0), (1, 1000, 40, 0, 0), (1, 600, 5, 0, 0)]
    assert own_times(*[ONE] * 4, *around, *[TWO] * 4) == {(1, 0, 8), (2, 0, 9)}


def test_prefill_on_an_idle_engine_is_left_out():
    assert own_times(*[ONE] * 4, (0, 1000, 43, 0, 1), *[ONE] * 4) == {(1, 0, 8)}


def test_no_steps_give_none():
    assert own_times() == set()
