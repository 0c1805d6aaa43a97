"""The few requests that are so long that they may set a fleet's size."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import Profile
from loratwin.core.search.slo import Slo
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.summary import clock_time
from loratwin.core.workload import BASE_MODEL, Requests
from loratwin.plan.demand import least_work_s

_COUNTS = (1, 3, 10)
_TIMES_THE_MEDIAN = 10
# A prompt matters if its prefill alone takes this share of the TTFT target.
_TARGET_SHARE = 0.25
_NAMED = 3


def longest_rows(requests: Requests, profile: Profile, slo: Slo) -> NDArray[np.intp]:
    """At most ten, the longest prompt first."""
    prompt_tokens = requests.prompt_tokens
    rows = np.flatnonzero(prompt_tokens >= _TIMES_THE_MEDIAN * np.median(prompt_tokens))
    rows = rows[np.argsort(-prompt_tokens[rows], kind="stable")[: _COUNTS[-1]]]
    prefills = requests.take(rows).with_prefixes(None)
    prefill_s = least_work_s(prefills._replace(output_tokens=np.ones_like(rows)), profile)
    return rows[1e3 * prefill_s >= _TARGET_SHARE * slo.ttft_ms]


def without_rows(requests: Requests, rows: NDArray) -> Requests:
    return requests.take(np.delete(np.arange(len(requests.adapter)), rows))


def few_that_set_the_size(
    log: TrafficLog, profile: Profile, slo: Slo, fewer_gpus: Callable[[TrafficLog], int | None]
) -> tuple[NDArray[np.intp], int] | None:
    """The fewest long requests without which `fewer_gpus` finds a count, and that count."""
    rows, found = longest_rows(log.requests, profile, slo), None
    for count in sorted({min(count, len(rows)) for count in _COUNTS} - {0}, reverse=True):
        gpus = fewer_gpus(log.take(np.delete(np.arange(len(log.requests.adapter)), rows[:count])))
        if gpus is None or (found and gpus > found[1]):
            break
        found = rows[:count], gpus
    return found


def name_requests(log: TrafficLog, rows: NDArray) -> str:
    def name(row: int) -> str:
        arrival_s, adapter, prompt_tokens, _ = (column[row] for column in log.requests)
        whose = "the base model" if adapter == BASE_MODEL else repr(log.names[adapter])
        return f"the prompt of {prompt_tokens:,} tokens to {whose} at {clock_time(log, arrival_s)}"

    more = f"; and {len(rows) - _NAMED} more" if len(rows) > _NAMED else ""
    return "; ".join(map(name, rows[:_NAMED].tolist())) + more
