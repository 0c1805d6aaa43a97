"""A plan's tables, as rows of text for the terminal and the report alike."""

import math

from loratwin.core.units import format_ms
from loratwin.plan.compare import RULES
from loratwin.plan.stored import Plan, Room, Summary
from loratwin.plan.wording import latency, limits_text, unit

Rows = list[tuple[str, ...]]
_OUTLOOK_SCALES = (1, 1.25, 1.5, 2)
_HEADINGS = (
    "Adapters", "max_loras", "max_lora_rank", "max_model_len",
    "Requests/s", "Worst p99 TTFT", "Worst TPOT",
)  # fmt: skip
TYPE_HEADINGS = (
    "GPU type", "Price a GPU-hour", "GPUs", "Tensor parallel", "Batched tokens",
    "Cost a month", "Per million tokens",
)  # fmt: skip


def gpu_headings(plan: Plan) -> tuple[str, ...]:
    return (unit(plan), *_HEADINGS)


def failing_first(plan: Plan) -> list[int]:
    """The servers' numbers. A pool's first stands for all."""
    return sorted(range(len(plan.distinct_gpus)), key=lambda number: plan.gpus[number].meets_target)


def gpu_rows(plan: Plan) -> list[tuple[str, ...]]:
    """Each is marked with its tiers."""
    members = {
        name: {a.name for a in plan.adapters if a.tier == name} for name in plan.tier_targets
    }
    others = {adapter.name for adapter in plan.adapters}.difference(*members.values())
    members |= {tier.name: others for tier in plan.tiers if tier.is_general}
    return [_gpu_row(number, plan, members) for number in failing_first(plan)]


def other_ways(plan: Plan) -> dict[str, str]:
    """The GPUs that each needs."""
    if not plan.baselines:
        return {}
    bare, over = " (with no spare)" * bool(plan.spare), f"over {plan.baselines_up_to}"
    return {
        f"A pool behind the router {plan.router}": str(plan.pool_gpus or "none found"),
        f"A placement{bare}": str(plan.search_gpus or "none found"),
        **{RULES[name].in_words + bare: str(n or over) for name, n in plan.baselines.items()},
    }


def type_rows(plan: Plan) -> list[tuple[str, ...]]:
    return [
        (
            row.gpu_type,
            f"{row.price_per_gpu_hour:g}",
            *(
                _cell(count, ",")
                for count in (row.gpus, row.tensor_parallel, row.max_num_batched_tokens)
            ),
            _cell(row.cost_per_month, ",.0f"),
            _cell(row.cost_per_million_tokens, ".3g"),
        )
        for row in plan.gpu_types
    ]


def type_notes(plan: Plan) -> list[str]:
    failures = [f"{row.gpu_type} has no plan. {row.reason}" for row in plan.gpu_types if row.reason]
    return ["Estimated. Tokens are those of prompts and outputs, at the mean rate.", *failures]


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _gpu_row(number: int, plan: Plan, members: dict[str, set[str]]) -> tuple[str, ...]:
    gpu, miss = plan.gpus[number], "unsure" if plan.verdict == "unsure" else "misses"
    latencies_ms = gpu.judged_p99_ttft_ms, gpu.judged_mean_tpot_ms
    marks = [miss] * (not gpu.meets_target) + ["standby"] * bool(gpu.covers)
    marks += [name for name, own in members.items() if not own.isdisjoint(gpu.adapters)]
    label = f"0–{len(plan.gpus) - 1}" if len(plan.gpus) > len(plan.distinct_gpus) else str(number)
    return (
        f"{label} ({', '.join(marks)})" if marks else label,
        f"{len(gpu.adapters):,}" + (" + base" if gpu.base_model_weight else ""),
        str(gpu.max_loras),
        str(gpu.max_lora_rank) if gpu.adapters else "-",
        str(gpu.max_model_len or "default"),
        f"{gpu.stretch.rate_per_s:.3g}",
        *map(_ms, latencies_ms),
    )


def tier_rows(plan: Plan) -> Rows:
    """With the headings."""
    miss = " (unsure)" if plan.verdict == "unsure" else " (misses)"
    rows = [
        (
            tier.name + miss * (not tier.meets_target),
            f"{tier.adapters:,}",
            f"{tier.requests:,}",
            limits_text(tier.target),
            *map(_ms, (tier.judged_p99_ttft_ms, tier.judged_mean_tpot_ms)),
        )
        for tier in plan.tiers
    ]
    return [("Tier", "Adapters", "Requests", "Target", *_HEADINGS[-2:]), *rows]


def comparison_rows(summaries: dict[str, Summary]) -> Rows:
    """A column for each, with its label on top."""
    columns = [
        {
            "": label,
            "GPU or profile": each.gpu_type or each.profile,
            "Model": each.model.rpartition("/")[2],
            **({"Speculation": "on"} if each.speculates else {}),
            "Layout": each.layout,
            "Adapters": f"{each.adapters:,}, to rank {each.max_lora_rank}",
            "Requests/s at the peak": f"{each.peak_rate_per_s:,.3g}",
            "Target": limits_text(each.target),
            **{f"Target for {name}": limits_text(slo) for name, slo in each.tiers.items()},
            "Verdict": each.verdict,
            "p99 TTFT": latency(each.p99_ttft_ms),
            "Mean TPOT": latency(each.mean_tpot_ms),
            "GPUs": f"{each.gpus:,}",
            "GPU-hours a day": f"{each.gpu_hours_per_day:,.0f}",
            "Price a GPU-hour": _cell(each.price_per_gpu_hour, "g"),
            "Cost a month": _cell(each.cost_per_month, ",.0f"),
        }
        for label, each in summaries.items()
    ]
    labels = dict.fromkeys(label for each in sorted(columns, key=len)[::-1] for label in each)
    rows = [(label, *(each.get(label, "-") for each in columns)) for label in labels]
    return rows[:1] + [row for row in rows[1:] if {*row[1:]} != {"-"}]


def beside_today(plan: Plan) -> Rows:
    return comparison_rows({"Today": plan.today, "Proposed": plan.summary}) if plan.today else []


def outlook_rows(plan: Plan) -> Rows:
    """With the headings. Beyond their room, the servers are taken to grow with the traffic."""

    def cell(scale: float, room: Room) -> str:
        servers = math.ceil(len(plan.gpus) * max(1, scale / max(0.01, 1 + room.growth)))
        if (scale, room.slower) == (1, 0) and plan.gpus_as_estimated:
            servers = plan.gpus_as_estimated // plan.gpus_per_server
        times = servers / len(plan.gpus)
        cost = f" ({times * plan.cost_per_month:,.0f})" if plan.cost_per_month else ""
        return f"{'≈ ' * (times > 1)}{servers * plan.gpus_per_server:,}{cost}"

    rows = [
        (
            (f"{room.slower:.0%} slower" if room.slower else "As profiled")
            + " (as judged)" * (room.slower == plan.slower),
            f"{room.growth:+.0%}",
            *(cell(scale, room) for scale in _OUTLOOK_SCALES),
        )
        for room in plan.room
    ]
    scales = (f"GPUs at {scale:g}×" for scale in _OUTLOOK_SCALES)
    return [("If real servers are", "Room to grow", *scales), *rows]


def _ms(latency_ms: float | None) -> str:
    return "-" if latency_ms is None else format_ms(latency_ms)
