"""Options that several commands share."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratwin.core.units import parse_bytes, parse_ms, parse_share

if TYPE_CHECKING:
    from loratwin.core.profile import Profile
    from loratwin.core.search import Slo
    from loratwin.plan import Plan
    from loratwin.plan.goal import Goal

RATES = typer.Option("--rates", metavar="LIST", help="Requests a second, dealt to the adapters.")
RANKS = typer.Option("--ranks", metavar="LIST", help="LoRA ranks, dealt to the adapters.")

Duration = Annotated[float, typer.Option("--duration", help="Simulated seconds.")]
Seed = Annotated[int, typer.Option("--seed", help="The same seed gives the same result.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ProfileName = Annotated[str, typer.Option("--name", help="The profile's name.")]
Encoding = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="Of the tables, such as cp1252.")
]

PrefixCaching = Annotated[
    bool | None,
    typer.Option(
        "--prefix-caching/--no-prefix-caching",
        "--enable-prefix-caching/--no-enable-prefix-caching",
        help="By default, as in the profile.",
    ),
]
SharedPrefix = Annotated[
    int,
    typer.Option(
        "--shared-prefix",
        metavar="TOKENS",
        min=0,
        help="This many leading tokens of each prompt are its adapter's system prompt.",
    ),
]

TtftP99 = Annotated[str | None, typer.Option("--ttft-p99", metavar="2s", help="The TTFT target.")]
Tpot = Annotated[str | None, typer.Option("--tpot", metavar="100ms", help="The mean TPOT target.")]
Headroom = Annotated[
    str | None, typer.Option("--headroom", metavar="20%", help="More traffic that must fit too.")
]
Slower = Annotated[
    str | None,
    typer.Option(
        "--slower",
        metavar="30%",
        help="Judge on servers this much slower than the profile.  [default: by its evidence]",
    ),
]


Stretch = Annotated[
    str | None,
    typer.Option("--stretch", metavar="10min", help="The target holds in every stretch this long."),
]
Slots = Annotated[
    int | None,
    typer.Option("--slots", help="Of a server, whose other LoRA flags then suit the adapters."),
]
MaxLoras = Annotated[
    int | None,
    typer.Option("--max-loras", help="As in vLLM, whose defaults the other LoRA flags then have."),
]
MaxCpuLoras = Annotated[
    int | None, typer.Option("--cpu-slots", "--max-cpu-loras", help="Of a server.")
]
MaxLoraRank = Annotated[int | None, typer.Option("--max-lora-rank", help="Of a server.")]
Spare = Annotated[
    int | None, typer.Option(help="The target must hold after losing this many servers.")
]
HostMemory = Annotated[
    str | None,
    typer.Option(
        "--host-memory", metavar="128GiB", help="For each GPU.  [default: twice the GPU's memory]"
    ),
]
WholeLogRule = Annotated[
    bool | None,
    typer.Option(
        "--whole-log-rule/--adapter-rule",
        help="Hold p99 TTFT over all requests alone, or for each adapter too.  [default: each]",
        show_default=False,
    ),
]
Tiers = Annotated[
    list[str] | None,
    typer.Option(
        "--tier",
        metavar="NAME:ttft-p99=1s,tpot=25ms",
        help="The target of the adapters whose column `tier` has this name; may be repeated.",
    ),
]
Scale = Annotated[float, typer.Option("--scale", help="Take this many times the requests.")]
Price = Annotated[float | None, typer.Option("--price", help="Of a GPU-hour, in any currency.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print all that the report says.")]
Router = Annotated[
    str | None,
    typer.Option(
        "--router",
        metavar="NAME",
        help="Of a pool: scorers, least-loaded, round-robin or weights (at random). The scorers "
        "take weights, as in scorers:queue=2,kv_cache=2,prefix=3,lora=2.  [default: scorers]",
    ),
]
Serve = Annotated[
    str | None, typer.Option("--serve", metavar="LINE", help="A `vllm serve` line, within quotes.")
]


def with_parameters(command: Any, parameters: list[inspect.Parameter]) -> Any:
    """Typer makes a command's options from its signature."""
    by_keyword = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(by_keyword)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def goal_of(
    plan: "Plan | None",
    slo: "Slo",
    stretch: str | None,
    router: str | None,
    spare: int | None,
    host_memory: str | None,
    whole_log_rule: bool | None,
    tiers: list[str] | None,
    startup: str | None = None,
    **more: Any,
) -> "Goal":
    """What the flags leave out is the plan's, or else the default."""
    from loratwin.plan.goal import Goal
    from loratwin.plan.tiers import parse_tiers

    given = {
        "startup_s": None if startup is None else parse_ms("--startup", startup, "5min") / 1e3,
        "stretch_s": None if stretch is None else parse_ms("--stretch", stretch) / 1e3,
        "router": router or None,
        "spare": spare,
        "whole_log_rule": whole_log_rule,
        "host_memory_gib": parse_bytes("--host-memory", host_memory) / 2**30
        if host_memory
        else None,
    }
    kept = {key: getattr(plan, key, None) for key in given}
    if plan and plan.format_version < 3:  # its rule was nobody's choice
        del kept["whole_log_rule"]
    known: dict[str, Any] = {k: v for k, v in (*kept.items(), *given.items()) if v is not None}
    known["tiers"] = (plan.tier_targets if plan else {}) | parse_tiers(tiers or (), slo)
    return Goal(slo, **known, **more)


def price_of(price: float | None, plan: "Plan | None", profile: "Profile") -> float | None:
    """A plan's own price holds only for its own kind of GPU."""
    return plan.price_per_gpu_hour if price is None and plan and plan.is_on(profile) else price


def slower_of(slower: str | None, plan: "Plan | None" = None) -> float | None:
    """`plan` is one whose profile is used again, so its margin is too, if it had one."""
    if slower is not None:
        return parse_share("--slower", slower)
    return plan.slower if plan and plan.basis else None


def input_file(path: Path) -> Path:
    """`-` is standard input, which may be a file that an output must spare."""
    return Path("/dev/stdin") if str(path) == "-" else path


def slo_of(
    ttft_p99: str | None, tpot: str | None, headroom: str | None, default: "Slo | None" = None
) -> "Slo":
    from loratwin.core.search import Slo

    default = default or Slo()
    return Slo(
        default.ttft_ms if ttft_p99 is None else parse_ms("--ttft-p99", ttft_p99),
        default.tpot_ms if tpot is None else parse_ms("--tpot", tpot),
        default.headroom if headroom is None else parse_share("--headroom", headroom),
    )
