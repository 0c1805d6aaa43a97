"""The figures of a plan's report, as SVG. No user's text is drawn in them."""

import io
import math
from itertools import cycle, product
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from numpy.typing import NDArray

from loratwin.core.theme import GREY, LINE_WIDTH, PALETTE, POINTS, new_figure
from loratwin.core.traces.log import TrafficLog
from loratwin.plan.stored import GpuPlan, Plan
from loratwin.plan.verdict import latencies_of
from loratwin.plan.wording import caution, counted, unit

_TIME_BINS = 200
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")
_WIDTH_IN = 9.0
# Around each panel. Margins that matplotlib works out would double the time to draw.
_LEFT_IN, _RIGHT_IN, _ABOVE_IN, _BELOW_IN, _LEGEND_IN = 0.75, 0.15, 0.28, 0.45, 0.25


def traffic_svg(plan: Plan, log: TrafficLog) -> str:
    figure, axes = _panels(1, 2 if log.names else 1, has_legend=False)
    unit, unit_s = _time_unit(log)
    bins = min(_TIME_BINS, len(log.requests.arrival_s) // 20 + 1)
    counts, edges_s = np.histogram(log.requests.arrival_s, bins, (0, log.span_s))
    axes[0].stairs(counts / np.diff(edges_s), edges_s / unit_s, baseline=None, linewidth=1.2)
    start_s, length_s = plan.stretch.start_s, plan.stretch.length_s
    title = "Traffic"
    if length_s < log.span_s:
        axes[0].axvspan(
            start_s / unit_s, (start_s + length_s) / unit_s, color=PALETTE[4], alpha=0.3
        )
        title += ", with the busiest stretch shaded"
    axes[0].set(title=title, xlabel=f"Time ({unit})", ylabel="Requests/s", ylim=(0, None))
    if log.names:
        requests = np.sort([adapter.requests for adapter in plan.adapters])[::-1]
        share_pct = 100 * np.append(0, requests.cumsum()) / len(log.requests.arrival_s)
        axes[1].plot(share_pct)
        axes[1].set(title="Skew", xlabel="Busiest adapters", ylabel="Share of requests (%)")
        axes[1].xaxis.get_major_locator().set_params(integer=True)
    return _svg(figure)


def timeline_svg(plan: Plan, log: TrafficLog) -> str:
    if not plan.timeline:
        return ""
    tiers: list[str | None] = [tier.name for tier in plan.tiers]
    tiers = tiers or [None]
    figure, axes = _panels(len(tiers), 2)
    unit, unit_s = _time_unit(log)
    panels = (("p99 TTFT", "p99_ttft_ms", "ttft_ms"), ("Mean TPOT", "mean_tpot_ms", "tpot_ms"))
    for axis, (tier, (title, key, limit)) in zip(axes, product(tiers, panels), strict=True):
        timeline = [each for each in plan.timeline if each.tier == tier]
        for has_headroom, label in enumerate(("Simulated", caution(plan).capitalize())):
            if own := [each for each in timeline if each.has_headroom == has_headroom]:
                edges_s = np.array([*(each.start_s for each in own), log.span_s])
                latency_ms = [getattr(each, key) for each in own]
                style = {"color": PALETTE[has_headroom], "linewidth": LINE_WIDTH, "label": label}
                axis.stairs(latency_ms, edges_s / unit_s, baseline=None, **style)
        if log.measured and not tier:
            middles_s, measured_ms = _measured_by_stretch(plan, log, key)
            axis.plot(middles_s / unit_s, measured_ms, color=PALETTE[6], label="Measured", **POINTS)
        target_ms = getattr(plan.target_of(tier), limit)
        axis.axhline(target_ms, color=GREY, linestyle="--", label="Target")
        title += f", tier {tiers.index(tier) + 1}" * bool(tier)
        axis.set(title=title, xlabel=f"Time ({unit})", ylabel="Latency (ms)")
        axis.set_ylim(0, 1.08 * axis.get_ylim()[1])
        axis.yaxis.set_major_formatter(_PLAIN)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="upper center", ncols=4)
    return _svg(figure)


def schedule_svg(plan: Plan) -> str:
    if not plan.schedule:
        return ""
    figure, axes = _panels(1, 2, has_legend=False)
    hours = np.linspace(0, 24, len(plan.schedule) + 1)
    for axis, key in zip(axes, ("replicas", "requests"), strict=True):
        axis.stairs([getattr(period, key) for period in plan.schedule], hours, fill=True, alpha=0.7)
        axis.set(xlabel="Hour of the day (UTC)", xticks=range(0, 25, 3), xlim=(0, 24))
        axis.yaxis.set_major_formatter(_PLAIN)
        axis.yaxis.get_major_locator().set_params(integer=True)
    axes[0].set_title("Replicas that serve")
    axes[1].set_title("Requests in the log, by period")
    return _svg(figure)


def slots_svg(plan: Plan) -> str:
    """For the GPUs that miss, and then those with the most adapters."""
    gpus = plan.distinct_gpus
    numbers = [number for number, gpu in enumerate(gpus) if gpu.slot_curve]
    numbers.sort(key=lambda number: gpus[number].meets_target)
    if not numbers:
        return ""
    columns = min(3, len(numbers))
    rows = math.ceil(len(numbers) / columns)
    figure, axes = _panels(rows, columns)
    for axis in axes[len(numbers) :]:
        axis.remove()
    for axis, number in zip(axes, numbers, strict=False):
        _draw_slots(axis, plan, plan.gpus[number])
        whose = "Each replica" if plan.layout == "pool" else f"{unit(plan)} {number}"
        axis.set_title(f"{whose}: {counted(len(gpus[number].adapters), 'adapter')}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="upper center", ncols=6)
    return _svg(figure)


def adapters_svg(plan: Plan) -> str:
    timed = [adapter for adapter in plan.adapters if adapter.p99_ttft_ms and adapter.requests]
    if not timed:
        return ""
    figure, (axis,) = _panels(1, 1)
    named = plan.tier_targets
    tiers = [None if tier.is_general else tier.name for tier in plan.tiers] or [None]
    for number, (tier, colour) in enumerate(zip(tiers, cycle(PALETTE), strict=False), 1):
        own = [a for a in timed if (a.tier if a.tier in named else None) == tier]
        label = f"Tier {number}" if named else "An adapter"
        points = [a.requests for a in own], [a.p99_ttft_ms for a in own]
        axis.plot(*points, "+", color=colour, label=label)
        axis.axhline(plan.target_of(tier).ttft_ms, color=colour, linestyle="--", label="Its target")
    axis.set(xlabel="Requests in the log", ylabel="Simulated p99 TTFT (ms)")
    _plain_log_axes(axis)
    figure.legend(loc="upper center", ncols=8)
    return _svg(figure)


def _panels(rows: int, columns: int, has_legend: bool = True) -> tuple[Figure, list[Any]]:
    row_in, column_in = 2.4, _WIDTH_IN / columns
    height_in, between_in = rows * row_in + has_legend * _LEGEND_IN, _ABOVE_IN + _BELOW_IN
    margins = {
        "left": _LEFT_IN / _WIDTH_IN,
        "right": 1 - _RIGHT_IN / _WIDTH_IN,
        "bottom": _BELOW_IN / height_in,
        "top": (rows * row_in - _ABOVE_IN) / height_in,
        "wspace": (_LEFT_IN + _RIGHT_IN) / (column_in - _LEFT_IN - _RIGHT_IN),
        "hspace": between_in / (row_in - between_in),
    }
    figure, axes = new_figure(rows, columns, height_in, _WIDTH_IN, gridspec_kw=margins)
    figure.set_layout_engine(None)
    return figure, axes


def _time_unit(log: TrafficLog) -> tuple[str, int]:
    return ("hours", 3600) if log.span_s > 3 * 3600 else ("minutes", 60)


def _measured_by_stretch(plan: Plan, log: TrafficLog, key: str) -> tuple[NDArray, NDArray]:
    """The middle of each of the plan's stretches, and the log's own figure there."""
    starts_s = [each.start_s for each in plan.timeline if not each.has_headroom]
    edges_s = np.array([*starts_s, log.span_s])
    cuts = log.requests.arrival_s.searchsorted(starts_s[1:])
    parts = map(latencies_of, *(np.split(column, cuts) for column in log.measured or ()))
    return (edges_s[1:] + edges_s[:-1]) / 2, np.array([getattr(each, key) for each in parts], float)


def _draw_slots(axis: Axes, plan: Plan, gpu: GpuPlan) -> None:
    slots = [point.max_loras for point in gpu.slot_curve]
    names = set(gpu.adapters)  # with several tiers, the loosest has the highest latencies
    slos = {plan.target_of(each.tier) for each in plan.adapters if each.name in names}
    ttft_ms, tpot_ms = (max(getattr(slo, key) for slo in slos) for key in ("ttft_ms", "tpot_ms"))
    curves = (
        ("p99 TTFT", [point.p99_ttft_ms for point in gpu.slot_curve], ttft_ms),
        ("Mean TPOT", [point.mean_tpot_ms for point in gpu.slot_curve], tpot_ms),
    )
    for (label, latency_ms, target_ms), colour in zip(curves, PALETTE, strict=False):
        axis.plot(slots, np.array(latency_ms, float), ".-", color=colour, label=label)
        axis.axhline(target_ms, color=colour, linestyle="--", linewidth=0.9, label="Its target")
    axis.axvline(gpu.max_loras, color=PALETTE[2], label="Chosen")
    end = max(2 * gpu.most_slots_that_start, 1.3 * gpu.max_loras)
    axis.axvspan(gpu.most_slots_that_start, end, color=GREY, alpha=0.2, label="Will not start")
    axis.set(xlabel="Slots (max_loras)", ylabel="Latency (ms)", xlim=(slots[0] / 1.3, end))
    _plain_log_axes(axis)


def _plain_log_axes(axis: Axes) -> None:
    axis.set(xscale="log", yscale="log")
    for side, (low, high) in ((axis.xaxis, axis.get_xlim()), (axis.yaxis, axis.get_ylim())):
        steps = (1, 2, 5) if high < 300 * low else (1,)
        side.set_major_locator(LogLocator(subs=steps))
        side.set_major_formatter(_PLAIN)
        side.set_minor_locator(NullLocator())


def _svg(figure: Figure) -> str:
    stream = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "loratwin"}):
        figure.savefig(
            stream, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    text = stream.getvalue()
    return text[text.index("<svg") :]
