"""Printing a plan or a check: the answer first, and the rest on request."""

import shlex
from pathlib import Path

from loratwin.cli import output
from loratwin.core.profile import Profile
from loratwin.core.progress import note
from loratwin.core.traces import TrafficLog, describe_traffic
from loratwin.plan import tables, wording
from loratwin.plan.deploy import serve_words
from loratwin.plan.stored import Check, Plan, Step

_PRINTED_ROWS, _PRINTED_ADAPTERS = 8, 6
# Of what was read, these bear most on whether the answer can be trusted.
_ALWAYS_OF_TRAFFIC = ("Read", "Left out", "Assumed")


def print_answer(
    plan: Plan, profile: Profile, log: TrafficLog, folder: Path, as_json: bool, is_verbose: bool
) -> None:
    """With `as_json`, the words go to standard error."""
    say, traffic = note if as_json else print, describe_traffic(log)
    if not is_verbose:
        traffic = {key: traffic[key] for key in _ALWAYS_OF_TRAFFIC if traffic[key] != "nothing"}
    say("\n".join([*wording.verdict_lines(plan, profile), ""]))
    if as_json:
        output.print_json(plan.model_dump())
        output.print_pairs(traffic, say)
    else:
        _print_tables(plan, is_verbose)
        output.print_pairs(wording.findings(plan, is_verbose) | traffic)
        if counts := tables.other_ways(plan):
            print()
            output.print_table([("Other ways to meet the target", "GPUs"), *counts.items()])
        if rows := tables.beside_today(plan):
            print()
            output.print_table(rows)
        if plan.rollout and plan.rollout.steps:
            _print_steps(plan, plan.rollout.steps, is_verbose)
        if not isinstance(plan, Check) and (is_verbose or len(plan.distinct_gpus) == 1):
            _print_serve_lines(plan, profile, folder)
    if is_verbose:
        say(f"\n{wording.basis(plan, log)}")
    output.print_warnings(plan.warnings)


def _print_tables(plan: Plan, is_verbose: bool) -> None:
    if plan.gpu_types:
        output.print_table([tables.TYPE_HEADINGS, *tables.type_rows(plan)])
        print(*tables.type_notes(plan), "", sep="\n")
    if rows := tables.gpu_rows(plan):
        shown = rows if is_verbose or len(rows) <= _PRINTED_ROWS + 1 else rows[:_PRINTED_ROWS]
        output.print_table([tables.gpu_headings(plan), *shown])
        more = len(rows) - len(shown)
        print(f"and {more:,} more: see the report, or give --verbose\n" if more else "")
    if plan.tiers:
        output.print_table(tables.tier_rows(plan))
        print()
    if is_verbose and plan.room:
        output.print_table(tables.outlook_rows(plan))
        print("Those with ≈ are estimated in proportion to the traffic.\n")


def _print_steps(plan: Plan, steps: tuple[Step, ...], is_verbose: bool) -> None:
    shown = steps if is_verbose else steps[:_PRINTED_ROWS]
    print("\nNo adapter is ever without a server in these steps. On Kubernetes, run rollout.sh.")
    for number, step in enumerate(shown, 1):
        print(f"{number}. {wording.step_text(plan, step)}")
    if more := len(steps) - len(shown):
        print(f"and {more:,} more: see the report, or give --verbose")


def _print_serve_lines(plan: Plan, profile: Profile, folder: Path) -> None:
    for number, gpu in enumerate(plan.distinct_gpus):
        words, adapters = serve_words(plan, profile, number), len(gpu.adapters)
        if adapters <= _PRINTED_ADAPTERS:
            print(f"\n{shlex.join(words)}")
        else:
            flags = shlex.join(words[:-adapters])
            print(f"\n{flags} ...  # {adapters:,} adapters, in {folder / 'serve.sh'}")
