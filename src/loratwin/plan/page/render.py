"""A plan as one HTML page that needs no other file."""

import shlex

from jinja2 import Environment, PackageLoader, StrictUndefined

from loratwin.core.profile import Profile
from loratwin.core.traces import TrafficLog, describe_traffic
from loratwin.plan import tables, wording
from loratwin.plan.deploy import serve_words
from loratwin.plan.document import MOST_CURVES
from loratwin.plan.page import charts
from loratwin.plan.stored import Check, GpuPlan, Plan


def report_html(plan: Plan, profile: Profile, log: TrafficLog) -> str:
    templates = Environment(
        loader=PackageLoader("loratwin.plan", "page"), autoescape=True, undefined=StrictUndefined
    )
    homes: dict[str, list[str]] = {}
    for number, gpu in enumerate(plan.distinct_gpus):
        for name, weight in zip(gpu.adapters, gpu.weights, strict=True):
            home = f"{number}" + f" ({100 * weight:.3g}%)" * (weight < 1)
            homes.setdefault(name, []).append("all" if plan.layout == "pool" else home)
    return templates.get_template("plan.html").render(
        plan=plan,
        wording=wording,
        tables=tables,
        schedule_svg=charts.schedule_svg(plan),
        by_name={adapter.name: adapter for adapter in plan.adapters},
        profile=profile,
        traffic=describe_traffic(log),
        basis=wording.basis(plan, log),
        is_check=isinstance(plan, Check),
        timeline_svg=charts.timeline_svg(plan, log),
        traffic_svg=charts.traffic_svg(plan, log),
        slots_svg=charts.slots_svg(plan),
        adapters_svg=charts.adapters_svg(plan),
        most_panels=MOST_CURVES,
        memory={n: _memory_gib(profile, plan.gpus[n]) for n in tables.failing_first(plan)},
        adapters=sorted(plan.adapters, key=lambda adapter: -(adapter.p99_ttft_ms or 0)),
        homes=homes,
        lines=[shlex.join(serve_words(plan, profile, i)) for i in range(len(plan.distinct_gpus))],
    )


def _memory_gib(profile: Profile, gpu: GpuPlan) -> dict[str, float]:
    gib_per_token = profile.kv_bytes_per_token / 2**30
    parts = {
        "Weights": profile.weights_gib,
        "Slots": (profile.memory.kv_tokens_without_slots - gpu.kv_tokens) * gib_per_token,
        "KV cache, used at peak": gpu.kv_tokens * gib_per_token * gpu.peak_kv_share,
        "KV cache, spare": gpu.kv_tokens * gib_per_token * (1 - gpu.peak_kv_share),
    }
    return parts | {
        "Activations and reserve": max(0, profile.device_memory_gib - sum(parts.values()))
    }
