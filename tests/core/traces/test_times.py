from datetime import UTC, datetime

import numpy as np
import pytest

from loratwin.core.errors import InputError

START = datetime(2026, 3, 14, 23, 59, 58, tzinfo=UTC)


def log_at(*times, header="time"):
    return f"{header}\tprompt_tokens\toutput_tokens\n" + "".join(f"{t}\t5\t5\n" for t in times)


@pytest.mark.parametrize(
    "times",
    [
        ("2026-03-14 23:59:58 UTC", "2026-03-15 00:00:03 UTC"),
        ("2026-03-15T00:59:58+01:00", "2026-03-15 00:00:03"),
        ("2026-03-15 00:59:58 CET", "2026-03-15 02:00:03 CEST"),
        ("2026-03-14 23:59:58,000", "2026-03-15 00:00:03,000"),
        ("2026-03-14 23:59:58.0 +0000 UTC", "2026-03-14 19:00:03.0 -0500 EST"),
        ("2026/3/14 23:59:58", "2026/3/15 0:00:03"),
        ("2026年3月14日 23:59:58", "2026年3月15日 00:00:03"),
        ("20260314T235958Z", "20260315T000003Z"),
        ("20260314235958000", "20260315000003000"),
        ("2026-03-14_23-59-58", "2026-03-15_00-00-03"),
        ("14.03.2026 23.59.58", "15.03.2026 00.00.03"),
        ("14/03/26 23:59:58", "15/03/26 00:00:03"),
        ("3/14/2026 11:59:58 PM", "3/15/2026 12:00:03 AM"),
        ("[14/Mar/2026:23:59:58 +0000]", "[15/Mar/2026:00:00:03 +0000]"),
        ("Mar 14, 2026 @ 23:59:58.000", "Mar 15, 2026 @ 00:00:03.000"),
        ("Sat, 14 Mar 2026 23:59:58 GMT", "Sun, 15 Mar 2026 00:00:03 GMT"),
        ("Sat Mar 14 23:59:58 UTC 2026", "Sun Mar 15 00:00:03 UTC 2026"),
        ("Sun Mar 15 2026 00:59:58 GMT+0100 (CET)", "Sun Mar 15 2026 01:00:03 GMT+0100 (CET)"),
        ("1773532798000000", "1773532803000000"),
        ("1,773,532,798", "1,773,532,803"),
    ],
    ids=lambda times: times[0],
)
def test_every_way_to_write_a_date_gives_the_same_instants(read, times):
    log = read(log_at(*times))
    assert (log.started_at, log.requests.arrival_s.tolist()) == (START, [0, 5])


def test_date_and_time_may_be_two_columns(read):
    log = read(log_at("2026-03-14\t23:59:58", "2026-03-15\t00:00:03", header="date\ttime"))
    assert (log.started_at, log.requests.arrival_s.tolist()) == (START, [0, 5])


@pytest.mark.parametrize("day", ["", "Mar 14 "])
def test_times_without_a_day_or_year_give_gaps_but_no_start(read, day):
    log = read(log_at(f"{day}10:00:58", f"{day}10:01:03"))
    assert (log.started_at, log.requests.arrival_s.tolist()) == (None, [0, 5])


def test_time_format_settles_day_and_month(read):
    content = log_at("03/04/2026 23:59:58", "04/04/2026 00:00:03")
    assert read(content, time_format="%d/%m/%Y %H:%M:%S").requests.arrival_s[1] == 5
    with pytest.raises(InputError, match=r"line 2: .* does not fit --time-format"):
        read(content, time_format="%Y-%m-%d")
    with pytest.raises(InputError, match="--time-format is '%Q'"):
        read(content, time_format="%Q")


def test_one_late_day_over_twelve_settles_all_the_rows(read):
    log = read(log_at(*["12/03/2026 23:59:58"] * 20_000, "13/03/2026 00:00:03"))
    assert log.requests.arrival_s[-1] == 5


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (("03/04/2026 23:59:58", "04/04/2026 00:00:03"), "either way round"),
        (("26/03/04 23:59:58", "26/03/05 00:00:03"), "either way round"),
        (("2026-13-05 10:00:00", "2026-13-05 10:00:01"), "line 2: time is '2026-13-05"),
        (("2026-03-05 10:00:00", "2026-03-05 25:00:01"), "line 3"),
        (("2026-03-05 10:00:00 IST", "2026-03-05 10:00:01 IST"), "--time-format"),
        (("23:59:58", "00:00:03"), "without the day and year"),
        (("59:58.1", "00:03.2"), "mm:ss.0"),
        (("1.77353E+09", "1.77354E+09"), "all its digits"),
        (("46095.4", "46095.5"), "day numbers"),
        (("260314235958", "260315000003"), "no epoch time"),
    ],
)
def test_times_that_read_two_ways_are_refused(read, times, message):
    with pytest.raises(InputError, match=message):
        read(log_at(*times))


@pytest.mark.parametrize(("first", "step"), [(0, 60), (1773532800, 10), (1773532800000, 300_000)])
def test_rounded_times_are_spread_over_their_step(read, first, step):
    log = read(log_at(*np.repeat(first + step * np.arange(6), 200)))
    step_s = step / 1000 if first > 1e12 else step
    assert np.diff(log.requests.arrival_s).max() < step_s / 10
    assert log.span_s == pytest.approx(6 * step_s, rel=0.01)


@pytest.mark.parametrize(("header", "last_s"), [("time_ms", 2), ("time_us", 0.002), ("ts", 2000)])
def test_columns_name_gives_the_unit(read, header, last_s):
    assert read(log_at(0, 2000, header=header)).requests.arrival_s[1] == last_s
