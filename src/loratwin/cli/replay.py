"""`loratwin replay`: a plan's traffic against a running server."""

from pathlib import Path
from typing import Annotated

import typer

from loratwin.cli import options, output
from loratwin.core.progress import note
from loratwin.core.units import format_duration, format_ms, parse_ms


def replay(
    folder: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan's folder.")],
    gpu: Annotated[int, typer.Option(help="Whose traffic to send.")] = 0,
    url: Annotated[
        str | None, typer.Option(help="The server. [default: as in that GPU's serve line]")
    ] = None,
    duration: Annotated[
        str | None, typer.Option(help="Send only this much of the stretch, such as 2min.")
    ] = None,
    slots: Annotated[
        int | None, typer.Option(help="The server's --max-loras, if it is not the plan's.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Send one GPU's planned traffic to a running vLLM, and print measured beside predicted.

    Exits with 1 if the server misses the plan's target.
    """
    from loratwin.core.profile import load_profile
    from loratwin.measure.live.client import latency_figures, measured_latencies
    from loratwin.measure.live.send_replay import send_replay
    from loratwin.plan import load_plan
    from loratwin.plan.deploy import FIRST_PORT
    from loratwin.plan.requests_file import load_requests, predict

    folder = folder.parent if folder.is_file() else folder
    plan, profile = load_plan(folder / "plan.json"), load_profile(folder / "profile.json")
    duration_s = parse_ms("--duration", duration) / 1e3 if duration else None
    traffic = load_requests(plan, folder / "requests.parquet", gpu, duration_s)
    outcome = predict(plan.gpus[gpu], profile, traffic, slots)
    url = url or f"http://127.0.0.1:{FIRST_PORT + gpu}"
    sending = format_duration(traffic.requests.arrival_s[-1])
    note(f"Sending {traffic.expected_requests:,} requests to {url} over {sending}.")
    calls = send_replay(url, plan.gpus[gpu].adapters, traffic)
    measured = measured_latencies(calls)
    predicted = latency_figures(outcome.ttft, outcome.tpot)
    own = {adapter.name: plan.target_of(adapter.tier) for adapter in plan.adapters}
    by_target = {
        slo: measured_latencies([call for call in calls if own.get(call.model, plan.target) == slo])
        for slo in {own.get(call.model, plan.target) for call in calls}
    }
    meets = all(
        figures["p99_ttft_ms"] <= slo.ttft_ms and not figures["mean_tpot_ms"] > slo.tpot_ms
        for slo, figures in by_target.items()
    )
    if as_json:
        output.print_json({"meets_target": meets, "measured": measured, "predicted": predicted})
    else:
        target, *others = by_target
        targets = {} if others else {"p99_ttft_ms": target.ttft_ms, "mean_tpot_ms": target.tpot_ms}
        rows = [
            (
                name,
                *(
                    format_ms(each.get(name, float("nan")))
                    for each in (measured, predicted, targets)
                ),
            )
            for name in predicted
        ]
        output.print_table([("", "measured", "predicted", "target"), *rows])
        whose = "the targets of its tiers" if others else "the target"
        print(f"\nThe server {'meets' if meets else 'misses'} {whose}.")
    raise typer.Exit(0 if meets else 1)
