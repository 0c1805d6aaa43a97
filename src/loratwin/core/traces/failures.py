"""Requests that failed. Unless no server would have served one, it is demand all the same."""

import numpy as np
from numpy.typing import NDArray

from loratwin.core.traces.columns import Rows
from loratwin.core.workload import Requests

# A spreadsheet saves these in its own language.
YES = r"true|t|yes|y|1(\.0)?|wahr|vrai|verdadero|verdadeiro|vero|waar"
_NO = r"false|f|no|n|0([.,]0+)?|falsch|faux|falso|onwaar"
_NO_ERROR = rf"{_NO}|ok|succe.*|completed?|2\d\d(\.0| .*)?|no[ _-]?(err|fail|exception)\w*\.?"
_FAILED = (
    r"(status_code_|client[_ ]|server[_ ])?(fail|error|cancel|abort|time[d_ ]*out|reject).*"
    r"|rate[_ ]?limit.*|throttl.*|overload.*|too[_ ]many.*|(service[_ ])?unavailable|dropped|shed"
    r"|deadline.*|resource[_ ]exhausted|incomplete|[45]\d\d(\.0| .*)?"
)
# The request itself is at fault: it is malformed, not allowed, too long, or for no model.
_UNSERVABLE = (
    r"(.*(code|status|http)\W{1,3})?4(0[0-7]|1[0135]|22)(\.0|\D.*)?"
    r"|.*(bad_? ?request|invalid|unauth|authenticat|forbidden|permission|not_? ?found"
    r"|does not exist|context_? ?(length|window)|too_? ?(long|large)|content_? ?(policy|filter)).*"
)
# OpenTelemetry's status code for an error is 2, and Envoy's for no response is 0.
_FAILED_BY_KEY = {"status.code": "|2", "response_code": "|0"}
# Without an id, a retry is a like request this soon after. With one, it may come later.
_LIKE_RETRY_S, _LONGEST_RETRY_S = 30, 3600
# Like requests are believed to be retries if they follow this share of failures, beyond chance.
_LEAST_RETRIED_SHARE = 0.25


def failed_rows(rows: Rows) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Those that failed, and those of them that any server would have refused."""
    has_failed, is_unservable = np.zeros((2, len(rows)), bool)
    for key, column in zip(rows.keys_of("status"), rows.each("status"), strict=True):
        own = "".join(code for end, code in _FAILED_BY_KEY.items() if key.endswith(end))
        has_failed |= column.matches(_FAILED + own)
        is_unservable |= column.matches(_UNSERVABLE)
    for column in rows.each("errors"):
        has_failed |= ~(column.is_empty() | column.matches(_NO_ERROR))
        is_unservable |= column.matches(_UNSERVABLE)
    for column in rows.each("success"):
        has_failed |= column.matches(_NO)
    return has_failed | is_unservable, is_unservable


def retries(
    requests: Requests, has_failed: NDArray, ids: NDArray | None, attempts: NDArray | None
) -> NDArray[np.bool_]:
    """Which requests only repeat one that failed, by the surest sign that the log has."""
    if ids is not None:  # -1 is no id
        before, gaps_s = _previous_with(ids, requests.arrival_s)
        if (is_retry := (ids >= 0) & has_failed[before] & (gaps_s < _LONGEST_RETRY_S)).any():
            return is_retry
    if attempts is not None:
        # A gateway that retries by itself logs only the last attempt, which is then no repeat.
        is_retry = attempts > attempts.min()
        return is_retry & (is_retry.cumsum() <= has_failed.cumsum() - has_failed)
    keys = requests.adapter.astype(np.int64) << 32 | requests.prompt_tokens
    before, gaps_s = _previous_with(keys, requests.arrival_s)
    is_close, is_known = gaps_s < _LIKE_RETRY_S, requests.prompt_tokens > 0
    is_retry, served = is_close & is_known & has_failed[before], is_known & ~has_failed
    by_chance = (is_close & served[before]).sum() / max(1, served.sum())
    failures = max(1, (is_known & has_failed).sum())
    share = (is_retry.sum() / failures - by_chance) / (1 - by_chance) if by_chance < 0.5 else 0
    if share < _LEAST_RETRIED_SHARE:
        return np.zeros_like(is_retry)
    return is_retry & (gaps_s <= np.sort(gaps_s[is_retry])[round(share * failures) - 1])


def like_requests(adapter: NDArray, is_whole: NDArray) -> NDArray[np.intp]:
    """For each request that is not whole, a random whole one: of its adapter, if that has any."""
    whole, adapter = np.flatnonzero(is_whole).astype(np.int32), adapter.astype(np.int16)
    by_adapter = whole[np.argsort(adapter[whole], kind="stable")]
    first, end = (
        adapter[by_adapter].searchsorted(adapter[~is_whole], s) for s in ("left", "right")
    )
    chance = np.random.Generator(np.random.SFC64(0)).random(len(first))
    own = by_adapter[np.minimum(first + (chance * (end - first)).astype(int), len(whole) - 1)]
    return np.where(end > first, own, whole[(chance * len(whole)).astype(int)])


def _previous_with(keys: NDArray, arrival_s: NDArray) -> tuple[NDArray, NDArray]:
    """The latest earlier request with the same key, and the time since. Without one, infinity."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    before, gaps_s = np.empty(len(keys), np.int32), np.empty(len(keys), np.float32)
    before[order] = np.roll(order, 1)
    gaps_s[order] = np.diff(arrival_s[order], prepend=-np.inf)
    gaps_s[keys[before] != keys] = np.inf
    return before, gaps_s
