"""Everything that `loratwin plan` writes."""

import shlex
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from loratwin.files import write_text
from loratwin.plan import words
from loratwin.plan.deploy import routing_csv, serve_script, serve_words
from loratwin.plan.folder import plan_folder
from loratwin.plan.rehearsal import save_requests
from loratwin.plan.stored import GpuPlan, Plan
from loratwin.plan.warnings import NOT_MODELLED
from loratwin.profile import Profile
from loratwin.profile.shapes import weight_bytes
from loratwin.report import plan_figures
from loratwin.traces import TrafficLog, describe_traffic
from loratwin.traces.summary import describe_stretch


def save_plan(plan: Plan, profile: Profile, log: TrafficLog, folder: str | Path) -> Path:
    """Write all of the files or none, and return the folder that holds them.

    A plan that misses its target goes to `missed/` in `folder`, if a good one is there.
    """
    destination = plan_folder(Path(folder), plan.meets_target)
    with destination.replacing() as scratch:
        write_text(scratch / "report.html", report_html(plan, profile, log))
        write_text(scratch / "serve.sh", serve_script(plan, profile))
        write_text(scratch / "routing.csv", routing_csv(plan))
        if plan.gpus:
            save_requests(plan, profile, log, scratch / "requests.parquet")
        profile.save(scratch / "profile.json")
        plan.save(scratch / "plan.json")
    return destination.path


def report_html(plan: Plan, profile: Profile, log: TrafficLog) -> str:
    templates = Environment(
        loader=PackageLoader("loratwin.report"), autoescape=True, undefined=StrictUndefined
    )
    homes: dict[str, list[str]] = {}
    for number, gpu in enumerate(plan.gpus):
        for name, weight in zip(gpu.adapters, gpu.weights, strict=True):
            homes.setdefault(name, []).append(f"{number}" + f" ({weight:.0%})" * (weight < 1))
    return templates.get_template("plan.html").render(
        plan=plan,
        words=words,
        testbed=profile.description,
        errors=profile.held_out_errors,
        not_modelled=NOT_MODELLED,
        traffic=describe_traffic(log),
        stretch=describe_stretch(log, plan.stretch.start_s, plan.stretch.length_s),
        traffic_svg=plan_figures.traffic_svg(plan, log),
        slots_svg=plan_figures.slots_svg(plan),
        adapters_svg=plan_figures.adapters_svg(plan),
        most_panels=plan_figures.MOST_PANELS,
        memory=[_memory_gib(profile, gpu) for gpu in plan.gpus],
        adapters=sorted(plan.adapters, key=lambda adapter: -(adapter.p99_ttft_ms or 0)),
        homes=homes,
        lines=[shlex.join(serve_words(plan, profile, i)) for i in range(len(plan.gpus))],
    )


def _memory_gib(profile: Profile, gpu: GpuPlan) -> dict[str, float]:
    gib_per_token = profile.model.kv_bytes_per_token / 2**30
    parts = {
        "Weights": weight_bytes(profile.model) / 2**30,
        "Slots": (profile.memory.kv_tokens_without_slots - gpu.kv_tokens) * gib_per_token,
        "KV cache, used at peak": gpu.kv_tokens * gib_per_token * gpu.peak_kv_share,
        "KV cache, spare": gpu.kv_tokens * gib_per_token * (1 - gpu.peak_kv_share),
    }
    return parts | {
        "Activations and reserve": max(0, profile.device_memory_gib - sum(parts.values()))
    }
