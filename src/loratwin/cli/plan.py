"""`loratwin plan`: from traffic and a latency target to GPUs and their flags."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loratwin.cli import options, output
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.progress import note, stages
from loratwin.units import parse_ms

if TYPE_CHECKING:
    from loratwin.plan import Plan
    from loratwin.profile import Profile

_PRINTED_LINES, _PRINTED_ADAPTERS = 4, 6


@chooses_profile("--model", "--base-model")
def plan(
    choice: ProfileChoice,
    traffic: Annotated[
        list[Path],
        typer.Argument(help="Request logs or rates: files, folders, or - for standard input."),
    ],
    adapters: Annotated[
        Path | None, typer.Option(metavar="FILE_OR_DIR", help="A table of ranks, or PEFT adapters.")
    ] = None,
    ttft_p99: options.TtftP99 = None,
    tpot: options.Tpot = None,
    gpus: Annotated[int | None, typer.Option(help="Plan the best that this many can do.")] = None,
    headroom: options.Headroom = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the plan's files.")] = Path("plan"),
    as_json: options.AsJson = False,
    columns: Annotated[str, typer.Option(help="Such as time=ts,adapter=model.")] = "",
    time_unit: Annotated[
        str | None, typer.Option(metavar="s|ms|us|ns", help="Of times that are plain numbers.")
    ] = None,
    spread: Annotated[
        int | None, typer.Option(metavar="N", help="Deal the requests to N adapters.")
    ] = None,
    zipf: Annotated[float, typer.Option(help="The skew of --spread; 0 is even.")] = 1.0,
    rank: Annotated[int | None, typer.Option(help="For adapters whose rank is not given.")] = None,
    stretch: Annotated[str, typer.Option(help="The length of the busiest stretch.")] = "10min",
    encoding: options.Encoding = None,
    time_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Of dates, such as '%d.%m.%Y %H:%M:%S'.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Keep only models like 'lora-*'; may be repeated."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            "--except", metavar="PATTERN", help="Leave out models like 'gpt-*'; may be repeated."
        ),
    ] = None,
    exact_times: Annotated[
        bool,
        typer.Option("--exact-times", help="Do not spread times that look rounded to minutes."),
    ] = False,
    prefix_caching: options.PrefixCaching = None,
    shared_prefix: options.SharedPrefix = 0,
) -> None:
    """Find the fewest GPUs that serve your traffic within a latency target.

    Exits with 1 if the target cannot be met.
    """
    from loratwin.plan import make_plan, wording
    from loratwin.plan.folder import require_plan_folder
    from loratwin.traces import describe_traffic, read_traffic
    from loratwin.traces.columns import parse_mapping
    from loratwin.traces.summary import describe_stretch

    slo, stretch_s = options.slo_of(ttft_p99, tpot, headroom), parse_ms("--stretch", stretch) / 1e3
    testbed, warnings = choice.load()
    testbed = testbed.with_prefix_caching(prefix_caching)
    mapping = parse_mapping(columns)
    other_inputs = [*choice.input_files(), *([options.input_file(adapters)] if adapters else [])]
    require_plan_folder(out, list(map(options.input_file, traffic)), other_inputs)
    say = note if as_json else print
    with stages() as report:
        report("Reading the traffic")
        log = read_traffic(
            traffic,
            testbed,
            adapters,
            mapping,
            time_unit,
            spread,
            zipf,
            rank,
            encoding=encoding,
            time_format=time_format,
            only=only or (),
            exclude=exclude or (),
            exact_times=exact_times,
            shared_prefix=shared_prefix,
            report=report,
        )
    output.print_pairs(describe_traffic(log), say)
    with stages() as report:
        made = make_plan(testbed, log, slo, gpus, stretch_s, report)
        made = made.model_copy(update={"warnings": (*warnings, *made.warnings)})
        report("Writing the report")
        from loratwin.plan.save import save_plan

        folder = save_plan(made, testbed, log, out)
    busiest = describe_stretch(log, made.stretch.start_s, made.stretch.length_s)
    say(f"\nPlanned for {busiest}, at {made.stretch.rate_per_s:,.3g} requests/s.")
    say(f"{wording.verdict(made)} Latencies are simulated on {testbed.name}.\n")
    if as_json:
        output.print_json(made.model_dump())
    else:
        _print_plan(made, testbed, folder)
    output.print_warnings(made.warnings)
    say(f"\nWrote plan.json, serve.sh, routing.csv and report.html to {folder}")
    if folder != out:
        say(f"The plan in {out} meets its own target, so it is left as it was.")
    raise typer.Exit(0 if made.meets_target else 1)


def _print_plan(made: "Plan", profile: "Profile", out: Path) -> None:
    from loratwin.plan import wording
    from loratwin.plan.deploy import serve_words
    from loratwin.plan.warnings import NOT_MODELLED

    if made.gpus:
        output.print_table([wording.gpu_headings(made), *wording.gpu_rows(made)])
        print()
    pairs = wording.findings(made)
    if counts := wording.baseline_counts(made):
        rules = "; ".join(f"{name}: {gpus}" for name, gpus in counts.items())
        pairs["GPUs by simple rules"] = f"{rules} (G is a GPU's slots, and N its adapters)"
    output.print_pairs(pairs)
    print(NOT_MODELLED)
    for number, gpu in enumerate(made.gpus[:_PRINTED_LINES]):
        line = serve_words(made, profile, number)
        if len(gpu.adapters) <= _PRINTED_ADAPTERS:
            print(f"\n{shlex.join(line)}")
        else:
            flags = shlex.join(line[: -len(gpu.adapters)])
            print(f"\n{flags} ...  # {len(gpu.adapters):,} adapters, in {out / 'serve.sh'}")
