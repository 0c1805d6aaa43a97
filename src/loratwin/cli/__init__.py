"""The `loratwin` command. Each command imports its heavy modules only when it runs."""

import atexit
import gc
import inspect
import io
import sys
from typing import Annotated

import typer

from loratwin import __version__
from loratwin.cli.calibrate import calibrate
from loratwin.cli.check import check
from loratwin.cli.compare import compare
from loratwin.cli.estimate import estimate, gpus
from loratwin.cli.init import init
from loratwin.cli.memory import memory
from loratwin.cli.plan import plan
from loratwin.cli.profile import profile
from loratwin.cli.profile_options import shipped_profiles_text
from loratwin.cli.recommend import recommend
from loratwin.cli.replay import replay
from loratwin.cli.simulate import simulate
from loratwin.cli.streams import surviving_closed_pipes
from loratwin.core.errors import InputError, explain

# At Python's default, a fifth of the time to import and to read goes to finding no garbage.
_OBJECTS_PER_COLLECTION = 200_000

app = typer.Typer(
    help="Choose vLLM's --max-loras and --max-cpu-loras with a calibrated twin of the server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    plan,
    check,
    compare,
    memory,
    recommend,
    simulate,
    estimate,
    gpus,
    profile,
    calibrate,
    replay,
    init,
):
    app.command(
        short_help=inspect.cleandoc(command.__doc__ or "").partition("\n\n")[0],  # or it is cut off
        epilog=shipped_profiles_text()
        if "profile" in inspect.signature(command).parameters
        else None,
    )(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"loratwin {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as the files are, whatever the locale
    try:
        with surviving_closed_pipes():
            app(prog_name="loratwin")
    except (InputError, OSError, MemoryError) as error:
        if isinstance(error, OSError):
            sys.stdout = io.StringIO()  # drop what could not be written
        with surviving_closed_pipes():
            print(explain(error), file=sys.stderr)
        sys.exit(2)
    finally:
        atexit.register(gc.freeze)  # or the exit would spend a tenth of a second on collecting
