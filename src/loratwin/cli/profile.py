"""`loratwin profile`: measure a real vLLM, and calibrate a profile from it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratwin.cli import options
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.cli.profile_url import Probing, profile_running
from loratwin.core.errors import InputError
from loratwin.core.progress import note

if TYPE_CHECKING:
    from loratwin.measure.live import ProfilingSettings

_MODEL_HELP = "A built-in name, or a config.json or its folder. With --url, also a Hub id."


@chooses_profile("--model", may_be_stored=False, model_help=_MODEL_HELP)
def profile(
    choice: ProfileChoice,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="For the results. A rerun resumes from it."),
    ] = None,
    server_args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="Passed to `vllm serve`.")
    ] = None,
    name: options.ProfileName = "measured",
    device: Annotated[str, typer.Option(metavar="gpu|cpu", help="Where vLLM runs.")] = "gpu",
    vllm: Annotated[
        str | None, typer.Option(metavar="PATH", help="Your own vllm, instead of the pinned one.")
    ] = None,
    ranks: Annotated[str, typer.Option(metavar="LIST", help="LoRA ranks to measure.")] = "8,16,32",
    effort: Annotated[
        str,
        typer.Option(
            metavar="quick|standard|thorough", help="They take a GPU 15, 20 and 60 minutes."
        ),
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
    url: Annotated[str | None, typer.Option(help="Probe the vLLM that is running there.")] = None,
    duration: Annotated[
        str | None, typer.Option(help="Of the probes, at most 10min.  [default: 8min]")
    ] = None,
    allow_traffic: Annotated[
        bool, typer.Option("--allow-traffic", help="Probe even a server that others use.")
    ] = False,
    serve: options.Serve = None,
    slots: Annotated[
        int | None, typer.Option("--slots", "--max-loras", help="Of a server.")
    ] = None,
    cpu_slots: options.MaxCpuLoras = None,
    max_rank: options.MaxLoraRank = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure vLLM, and write its profile.

    It starts servers on this machine. With --url, --gpu-type and --model, it probes one that is
    already running instead; the options from --url on describe that server.
    """
    if out is None and not (plan or check):
        raise InputError("Give --out, the folder for the results. See `loratwin profile --help`.")
    probing = Probing(
        url or "", serve, slots, cpu_slots, max_rank, duration, allow_traffic, as_json
    )
    if url is not None:
        is_usual = (device, ranks, effort) == ("gpu", "8,16,32", "standard")
        if server_args or vllm or real_weights or check or not is_usual:
            raise InputError(
                "With --url, no server is started. Leave out --device, --vllm, --ranks, --effort, "
                "--real-weights, --check and the arguments after --."
            )
        profile_running(choice, probing, name, None if plan else out)
        return
    if choice.gpu_type or choice.settings or any(probing):
        raise InputError(
            "--gpu-type and a server's flags go with --url. To start servers with flags of "
            "vLLM's, give those after --."
        )
    from loratwin.measure import Measurements, live, output_folders
    from loratwin.measure.calibrate import calibrate

    settings = _settings(
        name=name,
        model=choice.model or _fitting_model(device),
        device=device,
        vllm=vllm,
        server_args=server_args or (),
        dummy_weights=not real_weights,
        ranks=ranks.replace(",", " ").split(),
        effort=effort,
        start_timeout_s=start_timeout,
        request_timeout_s=request_timeout,
    )
    if out and not (plan or check):
        output_folders.require_results_folder(settings, out)
    print(live.describe_plan(settings), flush=True)
    if check:
        live.report_node(settings, out / "work" if out else Path())
    if plan or check or out is None:
        return
    live.check_remaining(settings, out / "work")
    for start in live.plan_starts(settings):
        live.measure_start(settings, start.name, out / "work")
    measurements = live.collect(settings, out / "work")
    with output_folders.measurements_folder(out).replacing() as scratch:
        measurements.save(scratch)
    note(f"Wrote {out / 'measurements'}.")
    calibrated = calibrate(Measurements.load(out / "measurements"))
    with output_folders.profile_folder(out).replacing() as scratch:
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

    from loratwin.core.storage.files import first_problem
    from loratwin.measure.live import ProfilingSettings

    try:
        return ProfilingSettings(**fields)
    except ValidationError as error:
        raise InputError(f"{first_problem(error)}. See `loratwin profile --help`.") from error
