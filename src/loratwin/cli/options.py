"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loratwin.units import parse_ms, parse_share

if TYPE_CHECKING:
    from loratwin.search import Slo

RATES = typer.Option("--rates", metavar="LIST", help="Requests a second, dealt to the adapters.")
RANKS = typer.Option("--ranks", metavar="LIST", help="LoRA ranks, dealt to the adapters.")

Duration = Annotated[float, typer.Option("--duration", help="Simulated seconds.")]
Seed = Annotated[int, typer.Option("--seed", help="The same seed gives the same result.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Encoding = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="Of the tables, such as cp1252.")
]

PrefixCaching = Annotated[
    bool | None,
    typer.Option("--prefix-caching/--no-prefix-caching", help="By default, as in the profile."),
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


def input_file(path: Path) -> Path:
    """`-` is standard input, which may be a file that an output must spare."""
    return Path("/dev/stdin") if str(path) == "-" else path


def slo_of(ttft_p99: str | None, tpot: str | None, headroom: str | None) -> "Slo":
    from loratwin.search import Slo

    default = Slo()
    return Slo(
        default.ttft_ms if ttft_p99 is None else parse_ms("--ttft-p99", ttft_p99),
        default.tpot_ms if tpot is None else parse_ms("--tpot", tpot),
        default.headroom if headroom is None else parse_share("--headroom", headroom),
    )
