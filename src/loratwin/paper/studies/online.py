"""Re-choosing the admitted adapters as the load drifts, against a static and a clairvoyant plan."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from loratwin.core.profile import Profile
from loratwin.core.theme import new_figure
from loratwin.core.twin.mechanisms.admission import Admission
from loratwin.core.workload import Replay
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import plots, study
from loratwin.paper.studies.logs import Mix
from loratwin.paper.studies.study import Context, Finding

MIX = Mix(200, 40, zipf=0.7)
LOADS = {"Drifting": 1.0, "Drifting and bursty": 4.0}  # each with its gap_cv
METHODS = ("Admit all", "Static", "Online", "Online, one restart", "Clairvoyant")
_WINDOW_S, _DRIFTS, _TUNING_SEED = 60.0, 3, 10_000
# Capturing CUDA graphs took the published servers about this long.
_RESTART_S, _RESTART_S_PER_SLOT = 35, 3.7


class _Setting(NamedTuple):
    slots: int
    max_adapters: int
    max_rate_per_s: float


_SETTINGS = [
    _Setting(slots, round(slots * ratio), rate_per_s)
    for slots, ratio, rate_per_s in product((32, 64), (1, 1.25, 1.6), (16, 20, 24))
]


class _Told(Admission):
    """Is told the rates of each window, and estimates nothing."""

    rates_per_s: Any

    def expected_rates_per_s(self, arrivals: NDArray, time_s: float) -> NDArray:
        return self.rates_per_s[min(round(time_s / self.window_s), len(self.rates_per_s) - 1)]


def run(context: Context) -> Finding:
    profile, duration_s, rows = context.llama, 3 * context.duration_s, []
    for load, gap_cv in LOADS.items():
        tuning = drifting_traffic(profile, duration_s, gap_cv, _TUNING_SEED)
        settings = {method: _tuned(profile, tuning, method) for method in METHODS}
        for seed in context.seeds:
            traffic = drifting_traffic(profile, duration_s, gap_cv, seed)
            for method, setting in settings.items():
                good = _served_in_time(profile, traffic, method, setting)
                rows.append(
                    {"load": load, "method": method, "seed": seed, "slots": setting[0].slots}
                    | {"in_time_pct": 100 * good / traffic.expected_requests}
                )
    runs = pd.DataFrame(rows)
    table = study.with_intervals(runs, ["load", "method", "slots"], ["in_time_pct"])
    headings = {"load": "Load", "method": "Method", "slots": "Slots at the start"}
    headings["in_time_pct"] = "Requests served in time (%)"
    figure, axes = new_figure(height_in=2.8)
    plots.draw_bars(axes[0], runs, "load", "in_time_pct", "method")
    axes[0].set(xlabel="", ylabel=headings["in_time_pct"])
    plots.share_legend(figure, axes, columns=5)
    provenance = (
        f"{simulated(profile)} No real system backs the controller. 200 adapters whose popularity "
        "turns over three times, at 10 to 40 requests/s. In time means TTFT ≤ 2 s and TPOT ≤ "
        "100 ms; a refused request is not. Each method's slots and limits are tuned on another "
        f"seed. A restart loses {_RESTART_S} s and {_RESTART_S_PER_SLOT} s a slot. "
        + context.seeds_note(duration_s)
    )
    return Finding(figure, runs, table, provenance, headings)


def drifting_traffic(profile: Profile, duration_s: float, gap_cv: float, seed: int) -> Replay:
    """The rate rises fourfold, and one adapter after another takes on a new popularity."""
    generator = np.random.default_rng([seed, 1])
    workload = MIX._replace(gap_cv=gap_cv).workload(profile.lengths, duration_s, seed)
    requests = workload.to_replay().requests
    share_done = requests.arrival_s / duration_s
    era = (_DRIFTS * share_done + generator.random(MIX.adapters)[requests.adapter]).astype(int)
    names = np.array([generator.permutation(MIX.adapters) for _ in range(_DRIFTS + 1)])
    requests = requests._replace(adapter=names[era, requests.adapter])
    is_kept = generator.random(len(era)) < 0.25 + 0.75 * share_done
    return Replay.of(requests.take(is_kept), workload.ranks, duration_s)


def _phases(traffic: Replay, method: str) -> list[tuple[float, float]]:
    end_s = traffic.duration_s or 0
    return [(0, end_s / 2), (end_s / 2, end_s)] if "restart" in method else [(0, end_s)]


def _tuned(profile: Profile, traffic: Replay, method: str) -> list[_Setting]:
    """The best setting for each phase."""
    choices = _SETTINGS
    if method == "Admit all":
        choices = [_Setting(slots, MIX.adapters, 1e6) for slots in (32, 64, 96, 128)]
    return [
        max(choices, key=lambda setting: _in_phase(profile, traffic, method, setting, *phase))
        for phase in _phases(traffic, method)
    ]


def _served_in_time(
    profile: Profile, traffic: Replay, method: str, settings: list[_Setting]
) -> int:
    pairs = zip(settings, _phases(traffic, method), strict=True)
    return sum(_in_phase(profile, traffic, method, setting, *phase) for setting, phase in pairs)


def _in_phase(
    profile: Profile, traffic: Replay, method: str, setting: _Setting, start_s: float, end_s: float
) -> int:
    if start_s:
        start_s += _RESTART_S + _RESTART_S_PER_SLOT * setting.slots
    if start_s >= end_s:
        return 0
    requests = traffic.requests.take(traffic.requests.arrival_s >= start_s)
    requests = requests._replace(arrival_s=requests.arrival_s - start_s)
    phase = Replay.of(requests, traffic.ranks, end_s - start_s)
    mechanisms = [] if method == "Admit all" else [_controller(phase, method, setting)]
    done = study.run_warm(profile, phase, setting.slots, mechanisms=mechanisms).requests
    is_late = (done["ttft_ms"] > study.SLO.ttft_ms) | (done["tpot_ms"] > study.SLO.tpot_ms)
    return int((~is_late).sum())


def _controller(traffic: Replay, method: str, setting: _Setting) -> Admission:
    limits: dict[str, Any] = setting._asdict() | {"window_s": _WINDOW_S}
    del limits["slots"]
    if method.startswith("Online"):
        return Admission(**limits)
    window = (traffic.requests.arrival_s // _WINDOW_S).astype(int)
    rates_per_s = np.zeros((window.max() + 1, MIX.adapters))
    np.add.at(rates_per_s, (window, traffic.requests.adapter), 1 / _WINDOW_S)
    if method == "Static":  # it knows each adapter's mean over the whole run
        rates_per_s = rates_per_s.mean(axis=0, keepdims=True)
    return _Told(**limits, rates_per_s=rates_per_s)
