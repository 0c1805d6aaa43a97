"""`loratwin plan`: from traffic and a latency target to GPUs and their flags."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratwin.cli import options
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.cli.traffic_options import TrafficChoice, reads_traffic
from loratwin.core.errors import InputError
from loratwin.core.progress import note, stages
from loratwin.core.units import parse_ms

if TYPE_CHECKING:
    from loratwin.plan import Plan

_FROM_HELP = "Keep this plan's servers, and move as few adapters as possible."


@chooses_profile("--model", "--base-model", may_be_priced=True)
@reads_traffic
def plan(
    choice: ProfileChoice,
    source: TrafficChoice,
    ttft_p99: options.TtftP99 = None,
    tpot: options.Tpot = None,
    tiers: options.Tiers = None,
    headroom: options.Headroom = None,
    slower: options.Slower = None,
    whole_log_rule: options.WholeLogRule = None,
    gpus: Annotated[int | None, typer.Option(help="Plan the best that this many can do.")] = None,
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="placement|pool",
            help="Each server has its own adapters, or all have all.  [default: placement]",
        ),
    ] = None,
    router: options.Router = None,
    schedule: Annotated[
        str | None, typer.Option(metavar="1h", help="Size a pool for each such period of the day.")
    ] = None,
    startup: Annotated[
        str | None, typer.Option(metavar="5min", help="How long a new replica takes to serve.")
    ] = None,
    scale: options.Scale = 1.0,
    price: options.Price = None,
    today: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A check of what you run, to show beside it.")
    ] = None,
    spare: options.Spare = None,
    host_memory: options.HostMemory = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also size the other layout, and some simple rules.")
    ] = False,
    earlier_folder: Annotated[
        Path | None, typer.Option("--from", metavar="PLAN", help=_FROM_HELP)
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Begins its names in Kubernetes.  [default: its own]")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the plan's files.")] = Path("plan"),
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    stretch: options.Stretch = None,
    prefix_caching: options.PrefixCaching = None,
) -> None:
    """Find the fewest GPUs that serve your traffic within a latency target.

    Exits with 1 if the target cannot be met, or if that is unsure.
    """
    from loratwin.cli.answer import print_answer
    from loratwin.core.estimate.lora_modules import with_slots_for
    from loratwin.plan.check import earlier_summary
    from loratwin.plan.folder import open_answer, open_plan, require_plan_folder
    from loratwin.plan.gpu_types import GpuTypes
    from loratwin.plan.planner import Planner

    earlier, its_profile = open_plan(earlier_folder) if earlier_folder else (None, None)
    slo = options.slo_of(ttft_p99, tpot, headroom, earlier.target if earlier else None)
    layout, choice = layout and layout.lower(), choice.for_other_model(its_profile)
    margin = options.slower_of(slower, None if choice.is_of_a_server else earlier)
    more: dict[str, Any] = {
        "gpus": gpus,
        "layout": layout,
        "earlier": earlier,
        "slower": margin,
        "name": name,
    }
    more |= {"compare": compare, "scale": scale, "schedule_s": _period_s(schedule, earlier)}
    if startup and not more["schedule_s"]:
        raise InputError("--startup is for a schedule. Give --schedule, or leave it out.")
    flags = (stretch, router, spare, host_memory, whole_log_rule, tiers, startup)
    goal = options.goal_of(earlier, slo, *flags, earlier_profile=its_profile, **more)
    running = open_answer(today) if today else None
    types, warnings = None, list[str]()
    if choice.prices:
        if gpus is not None or earlier or price:
            raise InputError("With --gpus, --from or --price, give one --gpu-type without a price.")
        types = GpuTypes(choice.prices, choice.model_to_estimate(), choice.settings, prefix_caching)
        profile = types.some_profile
    else:
        profile, warnings = choice.load(its_profile)
        profile = profile.with_prefix_caching(prefix_caching)
        goal = replace(goal, price_per_gpu_hour=options.price_of(price, earlier, profile))
    require_plan_folder(out, source.log_files, [*choice.input_files(), *source.other_files])
    say = note if as_json else print
    log = source.read(profile, earlier)
    if earlier and source.rank and not log.unranked and source.rank not in log.ranks:
        raise InputError(
            "With --from, --rank is for new adapters, and there are none. To change ranks, give "
            "--adapters."
        )
    with stages() as report:
        if types:
            made, profile = types.cheapest(log, goal, report)
        else:
            made = Planner(profile, log, goal, report).plan()
        profile = with_slots_for(profile, log.modules)
        now, summary = running or earlier, None
        paid = made.price_per_gpu_hour if now and now.is_on(profile) else None
        if running:
            summary = running.with_cost(running.price_per_gpu_hour or paid).summary
        elif earlier:
            report("Replaying the earlier plan")
            as_priced = replace(goal, price_per_gpu_hour=paid or earlier.price_per_gpu_hour)
            summary = earlier_summary(earlier, its_profile or profile, log, as_priced)
        made = made.model_copy(update={"warnings": (*warnings, *made.warnings), "today": summary})
        report("Writing the report")
        from loratwin.plan.save import save_plan

        folder = save_plan(made, profile, log, out)
    print_answer(made, profile, log, folder, as_json, verbose)
    files = ", the files that deploy it," if made.gpus else ""
    say(f"\nWrote plan.json{files} and report.html to {folder}")
    if folder != out:
        say(f"The plan in {out} meets its own target, so it is left as it was.")
    raise typer.Exit(0 if made.meets_target else 1)


def _period_s(schedule: str | None, earlier: "Plan | None") -> float | None:
    if schedule is not None:
        is_off = schedule.lower() in ("off", "none")
        return None if is_off else parse_ms("--schedule", schedule, "1h, 30min or off") / 1e3
    return earlier.schedule[0].length_s if earlier and earlier.schedule else None
