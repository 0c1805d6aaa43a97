"""`loratwin simulate`: one cell, or a table of them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loratwin.cli import options, output
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.core.errors import InputError

if TYPE_CHECKING:
    from loratwin.cli.cases import Case
    from loratwin.core.twin import Outcome


@chooses_profile("--model", "--base-model")
def simulate(
    choice: ProfileChoice,
    rates: Annotated[str | None, options.RATES] = None,
    ranks: Annotated[str | None, options.RANKS] = None,
    adapters: Annotated[int | None, typer.Option(help="N, vLLM's --max-cpu-loras.")] = None,
    slots: Annotated[int | None, typer.Option(help="G, vLLM's --max-loras.")] = None,
    duration: options.Duration = 3600,
    seed: options.Seed = 0,
    cases: Annotated[
        Path | None,
        typer.Option(help="A CSV of profile, rates, ranks, adapters, slots and, if wanted, seed."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write the results here, as CSV.")] = None,
    jobs: Annotated[int, typer.Option(min=1, max=256, help="Cases to run at once.")] = 1,
    mechanism: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[:KEY=VALUE,...]", help="A what-if change; may be repeated."),
    ] = None,
    cpu_slots: Annotated[int | None, typer.Option(help="Fewer than N spill to disk.")] = None,
    as_json: options.AsJson = False,
    encoding: options.Encoding = None,
    prefix_caching: options.PrefixCaching = None,
    shared_prefix: options.SharedPrefix = 0,
) -> None:
    """Simulate a server, or each row of a table of cases."""
    profile = choice.profile or choice.gpu_type
    if cases and not (choice.profile or choice.is_empty):
        raise InputError(
            "--gpu-type and its settings do not go with --cases. Write a profile with `loratwin "
            "estimate`, and name it in the table."
        )
    flags = dict(profile=profile, rates=rates, ranks=ranks, adapters=adapters, slots=slots)  # noqa: C408
    given = {name: str(value) for name, value in flags.items() if value is not None}
    if cases and given:
        raise InputError(f"--{next(iter(given))} does not go with --cases: put it in the table.")
    if not cases and (missing := [name for name in flags if name not in given]):
        raise InputError(f"Give --{', --'.join(missing)}, or a table with --cases.")

    from loratwin.cli.cases import Case, Common, read_cases, result_rows, write_results
    from loratwin.core.search.cautions import estimate_warnings
    from loratwin.core.storage.outputs import require_replaceable_file
    from loratwin.core.twin.mechanisms.catalogue import mechanism as by_name

    server = {"mechanisms": tuple(map(by_name, mechanism or ())), "cpu_slots": cpu_slots}
    common = Common(duration, seed, server, prefix_caching, shared_prefix)
    if cases:
        chosen = read_cases(cases, common, encoding)
    else:
        loaded, warnings = choice.load()
        output.print_warnings(warnings)
        cells = given | {"profile": choice.profile or loaded.name}
        chosen = [case := Case.from_cells(cells, common, lambda name: loaded)]
    if out:
        require_replaceable_file(
            out, _input_files(chosen, cases) if cases else choice.input_files()
        )
    if cases:
        output.print_warnings(
            dict.fromkeys(
                f"{each.profile.name}: {text}"
                for each in chosen
                for text in estimate_warnings(each.profile, has_lora=True)
            )
        )
        rows = result_rows(chosen, jobs)
    else:
        outcome = case.simulate()
        output.print_warnings(case.warnings(outcome))
        rows = [case.result_row(outcome)]
    if out or (cases and not as_json):
        write_results(rows, out)
    if as_json:
        output.print_json(rows if cases else rows[0])
    elif not cases:
        _print_outcome(case, outcome)


def _input_files(cases: list["Case"], table: Path) -> list[Path]:
    """A table may name the profiles that lie beside it."""
    from loratwin.core.profile.schema import profile_path

    names = sorted({case.cells["profile"] for case in cases})
    beside = [table.parent / name for name in names]
    return [*map(profile_path, names), options.input_file(table), *beside]


def _print_outcome(case: "Case", outcome: "Outcome") -> None:
    print(
        f"Simulated: {case.adapters:,} adapters in {case.slots:,} slots on {case.profile.name}, "
        f"{case.duration_s:,.10g} s, seed {case.seed}\n"
    )
    for change in case.server["mechanisms"]:
        print(f"What-if, which no real system backs: {change.name} ({change})\n")
    if outcome.status == "no_memory":
        print(
            f"Status  no_memory: vLLM will not start. The slots leave {outcome.kv_tokens:,} KV "
            f"tokens, and max_model_len needs {case.profile.tokens_to_start():,}. "
            "Use fewer slots, or lower --max-model-len."
        )
        return
    hits = {"Prefix cache": f"{outcome.prefix_hit_share:.0%} of the prompt tokens are hits"}
    output.print_pairs(
        {
            "Status": f"{outcome.status} (by throughput alone, however long requests wait)",
            "Throughput": output.throughput_text(outcome),
            "Requests": f"{outcome.finished:,} finished, {outcome.unfinished:,} unfinished; "
            f"{outcome.mean_running:,.0f} running and {outcome.mean_waiting:,.0f} waiting "
            "on average",
            "KV cache": f"{outcome.kv_tokens:,} tokens, {outcome.mean_kv_share:.0%} used on "
            f"average and {outcome.peak_kv_share:.0%} at peak; {outcome.preemptions:,} preemptions",
            **(hits if case.profile.engine.prefix_caching else {}),
            "Adapter loads": f"{outcome.cpu_loads:,} from CPU, {outcome.disk_loads:,} from disk, "
            f"{outcome.reloads:,.0f} reloads",
        }
    )
    output.print_latencies(outcome)
