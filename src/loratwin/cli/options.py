"""Options that several commands share."""

from typing import Annotated

import typer

PROFILE = typer.Option("--profile", metavar="NAME_OR_FILE", help="A shipped profile, or a file.")
RATES = typer.Option("--rates", metavar="LIST", help="Requests a second, dealt to the adapters.")
RANKS = typer.Option("--ranks", metavar="LIST", help="LoRA ranks, dealt to the adapters.")

Duration = Annotated[float, typer.Option("--duration", help="Simulated seconds.")]
Seed = Annotated[int, typer.Option("--seed", help="The same seed gives the same result.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
