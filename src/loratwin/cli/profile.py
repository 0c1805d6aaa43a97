"""`loratwin profile`: measure a real vLLM, and calibrate a profile from it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratwin.errors import InputError
from loratwin.progress import note

if TYPE_CHECKING:
    from loratwin.measure.live import ProfilingSettings


def profile(
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="For the results. A rerun resumes from it."),
    ] = None,
    server_args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="Passed to `vllm serve`.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A config.json, its folder, or a built-in shape. [default: what fits]"),
    ] = None,
    name: Annotated[str, typer.Option(help="The profile's name.")] = "measured",
    device: Annotated[str, typer.Option(metavar="gpu|cpu", help="Where vLLM runs.")] = "gpu",
    vllm: Annotated[
        str | None, typer.Option(metavar="PATH", help="Your own vllm, instead of the pinned one.")
    ] = None,
    ranks: Annotated[str, typer.Option(metavar="LIST", help="LoRA ranks to measure.")] = "8,16,32",
    effort: Annotated[
        str, typer.Option(metavar="standard|quick", help="Standard takes a GPU about an hour.")
    ] = "standard",
    real_weights: Annotated[
        bool, typer.Option("--real-weights", help="Load the weights in the model's folder.")
    ] = False,
    start_timeout: Annotated[float, typer.Option(help="Seconds that a start may take.")] = 1800,
    request_timeout: Annotated[float, typer.Option(help="Seconds of silence allowed.")] = 600,
    plan: Annotated[bool, typer.Option("--plan", help="Print the plan, and stop.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Check that this node can run the plan, and stop.")
    ] = False,
) -> None:
    """Measure vLLM on this machine, and write its measurements and profile."""
    from loratwin.calibrate import calibrate
    from loratwin.measure import Measurements, live
    from loratwin.measure.live import results

    settings = _settings(
        name=name,
        model=model or _fitting_model(device),
        device=device,
        vllm=vllm,
        server_args=server_args or (),
        dummy_weights=not real_weights,
        ranks=ranks.replace(",", " ").split(),
        effort=effort,
        start_timeout_s=start_timeout,
        request_timeout_s=request_timeout,
    )
    if out is None and not (plan or check):
        raise InputError("Give --out, the folder for the results. See `loratwin profile --help`.")
    if out and not (plan or check):
        results.require_results_folder(settings, out)
    print(live.describe_plan(settings), flush=True)
    if check:
        live.report_node(settings, out / "work" if out else Path())
    if plan or check or out is None:
        return
    live.check_remaining(settings, out / "work")
    for start in live.plan_starts(settings):
        live.measure_start(settings, start.name, out / "work")
    measurements = live.collect(settings, out / "work")
    with results.measurements_folder(out).replacing() as scratch:
        measurements.save(scratch)
    note(f"Wrote {out / 'measurements'}.")
    calibrated = calibrate(Measurements.load(out / "measurements"))
    with results.profile_folder(out).replacing() as scratch:
        calibrated.save(scratch / "profile.json")
    print(f"Wrote {out / 'profile.json'}. Give it to other commands as --profile.")


def _fitting_model(device: str) -> str:
    from loratwin.measure.live import ProfilingSettings, default_model, visible_gpus

    if device == "cpu":
        return "micro"
    gpus = visible_gpus()
    return default_model(gpus[0].memory_gib) if gpus else ProfilingSettings().model


def _settings(**fields: Any) -> "ProfilingSettings":
    from pydantic import ValidationError

    from loratwin.files import first_problem
    from loratwin.measure.live import ProfilingSettings

    try:
        return ProfilingSettings(**fields)
    except ValidationError as error:
        raise InputError(f"{first_problem(error)}. See `loratwin profile --help`.") from error
