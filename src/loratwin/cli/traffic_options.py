"""The arguments by which a command reads traffic."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratwin.cli import options
from loratwin.core.progress import stages

if TYPE_CHECKING:
    from loratwin.core.estimate.serve_line import ServeLine
    from loratwin.core.profile import Profile
    from loratwin.core.traces import TrafficLog
    from loratwin.plan import Plan

_TRAFFIC_HELP = (
    "Files, folders, or - for standard input. A log needs the columns time, prompt_tokens and "
    "output_tokens, and adapter for LoRA. A table of rates needs adapter and rate."
)


@dataclass(frozen=True)
class TrafficChoice:
    traffic: Annotated[list[Path], typer.Argument(help=_TRAFFIC_HELP)]
    adapters: Annotated[
        Path | None, typer.Option(metavar="FILE_OR_DIR", help="A table of ranks, or PEFT adapters.")
    ] = None
    columns: Annotated[str, typer.Option(help="Such as time=ts,adapter=model.")] = ""
    time_unit: Annotated[
        str | None, typer.Option(metavar="s|ms|us|ns", help="Of times that are plain numbers.")
    ] = None
    spread: Annotated[
        int | None, typer.Option(metavar="N", help="Deal the requests to N adapters.")
    ] = None
    zipf: Annotated[float, typer.Option(help="The skew of --spread; 0 is even.")] = 1.0
    rank: Annotated[int | None, typer.Option(help="For adapters whose rank is not given.")] = None
    encoding: options.Encoding = None
    time_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Of dates, such as '%d.%m.%Y %H:%M:%S'.")
    ] = None
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Keep only models like 'lora-*'; may be repeated."),
    ] = None
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            "--except", metavar="PATTERN", help="Leave out models like 'gpt-*'; may be repeated."
        ),
    ] = None
    exact_times: Annotated[
        bool,
        typer.Option("--exact-times", help="Do not spread times that look rounded to minutes."),
    ] = False
    shared_prefix: options.SharedPrefix = 0
    cached_tokens: Annotated[
        str | None,
        typer.Option(
            metavar="system-prompt|conversations", help="What a log's are.  [default: either]"
        ),
    ] = None
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="It does not bear on the load; may be repeated."),
    ] = None
    skip_unusable: Annotated[
        bool, typer.Option("--skip-unusable", help="Go on if over 5% of the rows are unusable.")
    ] = False
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Use the log from 14:00 (UTC), a date, or 90min into it."
        ),
    ] = None
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Use the log up to then.")] = (
        None
    )

    @property
    def log_files(self) -> list[Path]:
        return list(map(options.input_file, self.traffic))

    @property
    def other_files(self) -> list[Path]:
        return [options.input_file(self.adapters)] if self.adapters else []

    def read(
        self,
        profile: "Profile",
        plan: "Plan | None" = None,
        line: "ServeLine | None" = None,
        **purpose: Any,
    ) -> "TrafficLog":
        """`plan` or `line` gives the ranks and places that the files do not, and idle adapters."""
        from loratwin.core.traces import read_traffic
        from loratwin.core.traces.adapters import KnownAdapter, adapter_in
        from loratwin.core.traces.columns import parse_mapping

        mapping = parse_mapping(self.columns)
        planned = {
            adapter.name: KnownAdapter(
                adapter.rank,
                Path(adapter.path) if adapter.path else None,
                tokens_per_step=adapter.tokens_per_step,
                tier=adapter.tier,
            )
            for adapter in (plan.adapters if plan else ())
        }
        for name, path in line.adapters.items() if line else ():
            if found := adapter_in(Path(path), profile):
                planned[name] = found
        with stages() as report:
            report("Reading the traffic")
            return read_traffic(
                self.traffic,
                profile,
                self.adapters,
                mapping,
                self.time_unit,
                self.spread,
                self.zipf,
                self.rank,
                encoding=self.encoding,
                time_format=self.time_format,
                only=self.only or (),
                exclude=self.exclude or (),
                exact_times=self.exact_times,
                shared_prefix=self.shared_prefix,
                report=report,
                cached_tokens=self.cached_tokens,
                ignore=self.ignore or (),
                skip_unusable=self.skip_unusable,
                since=self.since,
                until=self.until,
                planned=planned,
                base_names=line.base_names if line else (),
                **purpose,
            )


def reads_traffic(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the fields of `TrafficChoice` in place of its parameter `source`."""
    added = inspect.signature(TrafficChoice).parameters

    @wraps(command)
    def with_source(**arguments: Any) -> None:
        source = TrafficChoice(**{name: arguments.pop(name) for name in added})
        command(source=source, **arguments)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "source"]
    return options.with_parameters(with_source, [*own, *added.values()])
