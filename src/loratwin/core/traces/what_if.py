"""Other traffic from the same log: a window of its time, or more tenants."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from loratwin.core.errors import InputError
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.names import some_of
from loratwin.core.traces.summary import clock_time
from loratwin.core.units import DAY_S, parse_ms
from loratwin.core.workload import BASE_MODEL, Requests

_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)")
_SLACK_S = 60  # a day's log begins a little after midnight, and ends a little before


def within(log: TrafficLog, since: str | None, until: str | None) -> TrafficLog:
    """Adapters that have no request in the window stay, as idle ones."""
    if log.is_drawn:
        raise InputError("A table of steady rates has no times. Leave out --since and --until.")
    start_s = _offset_s(log, "--since", since, -_SLACK_S) if since else 0.0
    end_s = _offset_s(log, "--until", until, start_s) if until else log.span_s
    start_s, end_s = max(0.0, start_s), min(end_s, log.span_s)
    first, last = log.requests.arrival_s.searchsorted([start_s, end_s])
    if last - first < 2:
        raise InputError(
            f"Under 2 requests are between --since and --until. Give one window, from "
            f"{clock_time(log, 0)} to {clock_time(log, log.span_s)}."
        )
    part = log.take(slice(first, last))
    if start_s + DAY_S < log.span_s and any(
        map(_TIME_OF_DAY.fullmatch, (since or "", until or ""))
    ):
        part = part.noting(
            "A time of day is on the first day that has it; give a date for another."
        )
    outside = {"outside --since and --until": int(len(log.requests.adapter) - (last - first))}
    return replace(
        part,
        requests=part.requests._replace(arrival_s=part.requests.arrival_s - start_s),
        span_s=end_s - start_s,
        started_at=log.started_at and log.started_at + timedelta(seconds=start_s),
        left_out=log.left_out | outside,
    )


def with_added(log: TrafficLog, more: TrafficLog) -> TrafficLog:
    """`more` was drawn from steady rates over the same time, and shares no prefixes."""
    names = tuple(dict.fromkeys([*log.names, *more.names]))
    number_of = {name: number for number, name in enumerate(names)}
    numbers = np.array([*map(number_of.get, more.names), BASE_MODEL], np.int32)
    ranks = np.append(log.ranks, np.full(len(names) - len(log.names), np.nan))
    np.fmax.at(ranks, numbers[:-1], more.ranks)
    added = more.requests._replace(adapter=numbers[more.requests.adapter])
    columns: list[tuple] = list(zip(log.requests, added, strict=True))
    requests = Requests._make(map(np.concatenate, columns))
    padding, own_tokens = (0, len(added.adapter)), log.system_prompt_tokens
    if prefixes := log.requests.prefixes:
        strand, shared_tokens = (np.pad(column, padding) for column in prefixes[:2])
        requests.prefixes = prefixes._replace(strand=strand, shared_tokens=shared_tokens)
    whose = some_of(more.names) or "the base model"
    return replace(
        log,
        requests=requests,
        names=names,
        ranks=ranks,
        measured=None,  # it was not of this traffic
        system_prompt_tokens=None if own_tokens is None else np.pad(own_tokens, padding),
        tiers=log.tiers | more.tiers,
        source=f"{log.source} and {more.source}",
        left_out=more.left_out | log.left_out,
        notes=(*log.notes, f"The rates of {whose} are added all through the log.", *more.notes),
    ).take(np.argsort(requests.arrival_s, kind="stable"))


def _offset_s(log: TrafficLog, flag: str, text: str, after_s: float) -> float:
    """From the log's start. A time of day is the first after `after_s`."""
    with suppress(InputError):
        return parse_ms(flag, text) / 1e3
    if log.started_at is None:
        raise InputError(f"The log has no dates. Give {flag} as a time into it, such as 90min.")
    if found := _TIME_OF_DAY.fullmatch(text.strip()):
        offset_s = 3600 * int(found[1]) + 60 * int(found[2]) - log.clock_s
        is_past = offset_s <= after_s and offset_s + DAY_S < log.span_s + _SLACK_S
        return offset_s + DAY_S * is_past
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(
            f"{flag} is {text!r}. Give a time such as 14:00, 2026-12-22T14:00 or 90min."
        ) from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (moment - log.started_at.replace(tzinfo=UTC)).total_seconds()
