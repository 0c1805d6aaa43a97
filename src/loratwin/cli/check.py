"""`loratwin check`: whether given servers meet a target on some traffic."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratwin.cli import options
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.cli.traffic_options import TrafficChoice, reads_traffic
from loratwin.core.errors import InputError
from loratwin.core.progress import note, stages

if TYPE_CHECKING:
    from loratwin.core.profile import Profile
    from loratwin.core.traces import TrafficLog
    from loratwin.core.twin import ServerConfig
    from loratwin.plan import Plan


@chooses_profile("--model", "--base-model")
@reads_traffic
def check(
    choice: ProfileChoice,
    source: TrafficChoice,
    plan_folder: Annotated[
        Path | None, typer.Option("--plan", metavar="DIR", help="Check this plan's servers.")
    ] = None,
    serve: options.Serve = None,
    replicas: Annotated[
        int | None, typer.Option(help="Servers that each have every adapter.  [default: 1]")
    ] = None,
    slots: options.Slots = None,
    max_loras: options.MaxLoras = None,
    cpu_slots: options.MaxCpuLoras = None,
    max_rank: options.MaxLoraRank = None,
    router: options.Router = None,
    spare: options.Spare = None,
    host_memory: options.HostMemory = None,
    every_rank: Annotated[
        int | None, typer.Option(min=1, max=512, help="What if every adapter had this rank?")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option("--scheduling-policy", metavar="fcfs|priority", help="Of a server."),
    ] = None,
    scale: options.Scale = 1.0,
    price: options.Price = None,
    ttft_p99: options.TtftP99 = None,
    tpot: options.Tpot = None,
    tiers: options.Tiers = None,
    headroom: options.Headroom = None,
    slower: options.Slower = None,
    whole_log_rule: options.WholeLogRule = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the report.")] = Path("check"),
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    stretch: options.Stretch = None,
    prefix_caching: options.PrefixCaching = None,
) -> None:
    """Say whether the servers that you run meet a latency target, and what would help.

    Give --plan, --slots or --serve. Exits with 1 if the target is missed, or if that is unsure.
    """
    from loratwin.cli.answer import print_answer
    from loratwin.core.estimate.budget import longest_model_len
    from loratwin.core.estimate.lora_modules import (
        EMBEDDINGS_FLAG,
        lacks_embedding_slots,
        with_slots_for,
    )
    from loratwin.core.estimate.serve_line import LoraFlags, lora_flags
    from loratwin.core.profile import slot_rank
    from loratwin.plan.check import Checker
    from loratwin.plan.folder import open_plan, require_check_folder

    plan, its_profile = open_plan(plan_folder) if plan_folder else (None, None)
    if max_loras is not None and (plan or slots is not None):  # they settle the other flags
        slots, max_loras = max_loras, None
    _require_one_fleet(plan, serve, max_loras if slots is None else slots, replicas, router)
    slo = options.slo_of(ttft_p99, tpot, headroom, plan.target if plan else None)
    layout = plan.layout if plan else "pool"
    choice = choice.for_other_model(its_profile)
    margin = options.slower_of(slower, None if choice.is_of_a_server else plan)
    given = (stretch, router, spare, host_memory, whole_log_rule, tiers)
    goal = options.goal_of(plan, slo, *given, layout=layout, slower=margin, scale=scale)
    profile, warnings, line = choice.load_served(serve, its_profile, has_tiers=True)
    goal = replace(goal, price_per_gpu_hour=options.price_of(price, plan, profile))
    flags = lora_flags(line, LoraFlags(slots, cpu_slots, max_rank), max_loras)._asdict()
    length = ((line.settings if line else {}) | choice.settings).get("max_model_len")
    if line and line.fits_model_len and not length:
        kv_tokens = profile.kv_tokens(flags["slots"], flags["max_rank"])
        length = max(2, min(profile.engine.max_model_len, longest_model_len(profile, kv_tokens)))
    policy = policy or (line and line.scheduling_policy)
    if policy not in (None, "fcfs", "priority"):
        raise InputError(f"--scheduling-policy is {policy!r}. Give fcfs or priority.")
    flags |= {"max_model_len": length, "by_priority": policy and policy == "priority"}
    profile = profile.with_prefix_caching(prefix_caching)
    require_check_folder(out, source.log_files, [*choice.input_files(), *source.other_files])
    say = note if as_json else print
    log = source.read(profile, plan, line, with_latencies=True)
    configs = _configs(plan, {name: value for name, value in flags.items() if value is not None})
    if plan and source.rank and log.unranked and not every_rank:
        warnings.append(
            f"--rank {source.rank} is only for the {log.unranked:,} adapters that the plan lacks. "
            "To change the others too, give --every-rank."
        )
    if rank := every_rank or (plan and not log.unranked and source.rank):
        log = replace(log, ranks=0 * log.ranks + rank)
        log = log.noting(f"What if every adapter had rank {rank}?")
        if plan and not max_rank:
            configs = [replace(c, max_rank=max(slot_rank(rank), c.max_rank or 0)) for c in configs]
    if line and line.adapters and not source.spread:  # whose adapters have made-up names
        _require_listed(line.adapters, log)
    if lacks_embedding_slots(profile, log.modules) and (line or max_loras or plan):
        raise InputError(
            "Some adapters change embed_tokens or lm_head, which this server would ignore. Add "
            f"{EMBEDDINGS_FLAG} to its --serve line, or plan again."
        )
    profile = with_slots_for(profile, log.modules)

    def with_settings(settings: dict[str, Any]) -> "Profile":
        other = replace(choice, settings=choice.settings | settings)
        loaded = other.load_served(serve, its_profile, has_tiers=True)[0]
        return with_slots_for(loaded.with_prefix_caching(prefix_caching), log.modules)

    with stages() as report:
        checker = Checker(profile, log, goal, report, with_settings)
        if plan:
            found = checker.of_plan(plan, configs, replicas)
        else:
            found = checker.of_pool(configs[0], 1 if replicas is None else replicas)
        found = found.model_copy(update={"warnings": (*warnings, *found.warnings)})
        report("Writing the report")
        from loratwin.plan.save import save_check

        save_check(found, profile, log, out)
    print_answer(found, profile, log, out, as_json, verbose)
    say(f"\nWrote check.json and report.html to {out}")
    raise typer.Exit(0 if found.meets_target else 1)


def _require_one_fleet(
    plan: "Plan | None",
    serve: str | None,
    slots: int | None,
    replicas: int | None,
    router: str | None,
) -> None:
    if plan is None and serve is None and slots is None:
        raise InputError("Say what to check: give --plan, or --slots or --serve with --replicas.")
    if plan and serve is not None:
        raise InputError("Give --plan or --serve, not both.")
    if plan and not plan.gpus:
        raise InputError("The plan of --plan has no servers. Give another.")
    if plan and plan.layout == "placement" and (replicas is not None or router):
        raise InputError(
            "The plan places adapters on servers, so --replicas and --router do not apply. "
            "To check a pool, leave out --plan."
        )


def _require_listed(listed: Iterable[str], log: "TrafficLog") -> None:
    from loratwin.core.traces.names import some_of

    used = set(compress(log.names, log.request_counts()[1:]))
    if missing := sorted(used.difference(listed)):
        raise InputError(
            f"--lora-modules does not list {some_of(missing)}, so vLLM would refuse them. "
            "Add them, or remove --lora-modules if adapters are loaded while it runs."
        )


def _configs(plan: "Plan | None", flags: dict[str, Any]) -> list["ServerConfig"]:
    """One for each server of the plan, or one for all. `flags` win over the plan."""
    from loratwin.core.twin import ServerConfig

    given = [gpu.config for gpu in plan.gpus] if plan else [ServerConfig(0)]

    def changed(config: "ServerConfig") -> "ServerConfig":
        cpu_slots = config.cpu_slots and max(config.cpu_slots, flags.get("slots", 0))
        changes: dict[str, Any] = {"cpu_slots": cpu_slots or None} | flags
        return replace(config, **changes)

    return list(map(changed, given))
