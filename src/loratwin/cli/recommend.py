"""`loratwin recommend`: the best (adapters, slots) for some rates and ranks."""

from pathlib import Path
from typing import Annotated

import typer

from loratwin.cli import options, output
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.core.errors import InputError
from loratwin.core.progress import note


@chooses_profile("--base-model")
def recommend(
    choice: ProfileChoice,
    rates: Annotated[str, options.RATES],
    ranks: Annotated[str, options.RANKS],
    model: Annotated[
        Path | None,
        typer.Option(metavar="TRAINED_FILE", help="Ask a trained model instead of searching."),
    ] = None,
    ttft_p99: options.TtftP99 = None,
    tpot: options.Tpot = None,
    headroom: options.Headroom = None,
    slower: options.Slower = None,
    paper_rule: Annotated[
        bool,
        typer.Option("--paper-rule", help="Only serve 90% of the tokens, however long they wait."),
    ] = False,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
    prefix_caching: options.PrefixCaching = None,
    shared_prefix: options.SharedPrefix = 0,
) -> None:
    """Find how many adapters one GPU can carry, and how many slots to give them.

    Exits with 1 if the answer misses the latency target, or if that is unsure.
    """
    from loratwin.core.profile.margin import what_would_settle
    from loratwin.core.workload import Scenario
    from loratwin.paper.recommend import advise

    if paper_rule and (ttft_p99, tpot, headroom) != (None, None, None):
        raise InputError("--paper-rule has no latency target. Give the one or the other.")
    slo = None if paper_rule else options.slo_of(ttft_p99, tpot, headroom)
    profile, warnings = choice.load()
    server = profile.with_prefix_caching(prefix_caching)
    scenario = Scenario.parse(rates, ranks, shared_prefix)
    advice = advise(server, scenario, model, slo, seed, options.slower_of(slower))
    warnings += advice.warnings
    output.print_warnings(warnings)
    say = note if as_json else print
    chosen_by = f"the model in {model}" if model else "a search with the twin"
    say(f"Chosen by {chosen_by}; the figures are simulated on {choice.profile or profile.name}.")
    say(advice.margin.basis)
    if advice.verdict == "unsure":
        say(f"Unsure: it holds only as profiled. {what_would_settle(profile)}")
    if as_json:
        keys = ("adapters", "slots", "vllm_flags", "verdict", "slower_tolerated")
        answer = {key: getattr(advice, key) for key in keys} | advice.margin._asdict()
        answer["meets_target"] = advice.verdict == "meets"
        output.print_json({**answer, **advice.outcome.summary(), "warnings": warnings})
    else:
        print()
        output.print_pairs(
            {
                "Adapters": str(advice.adapters),
                "Slots": str(advice.slots),
                "vLLM flags": advice.vllm_flags,
                "Throughput": output.throughput_text(advice.outcome),
            }
        )
        output.print_latencies(advice.outcome)
    raise typer.Exit(0 if advice.verdict == "meets" else 1)
