"""`loratwin profile --url`: an estimate, corrected by probing a server that is running."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from loratwin.cli import output
from loratwin.cli.calibrate import finish
from loratwin.cli.profile_options import ProfileChoice
from loratwin.core.errors import require_between
from loratwin.core.progress import note


class Probing(NamedTuple):
    url: str
    serve: str | None
    slots: int | None
    cpu_slots: int | None
    max_rank: int | None
    duration: str | None
    allows_traffic: bool
    as_json: bool


def profile_running(choice: ProfileChoice, asked: Probing, name: str, out: Path | None) -> None:
    """Without `out`, it only says what it would send."""
    from loratwin.core.estimate.serve_line import LoraFlags, lora_flags
    from loratwin.core.estimate.server import DEFAULT_MAX_RANK
    from loratwin.core.units import parse_ms
    from loratwin.measure.live.endpoint import Endpoint
    from loratwin.measure.observe import running_server
    from loratwin.measure.output_folders import require_calibration_folder

    endpoint, duration_s = Endpoint(asked.url), float(running_server.DEFAULT_DURATION_S)
    if asked.duration:
        duration_s = parse_ms("--duration", asked.duration) / 1e3
        require_between(
            "--duration in seconds", duration_s, running_server.SHORTEST_S, running_server.LONGEST_S
        )
    choice.require_gpu_type()
    if out:
        require_calibration_folder(out, [], choice.input_files())
    server = running_server.RunningServer(endpoint, asked.allows_traffic)
    settings = {"vllm_version": server.version} | choice.settings | server.settings
    estimate, warnings, line = replace(choice, settings=settings).load_served(asked.serve)
    estimate = server.with_own_cache(estimate)
    tokens_per_step = server.own_tokens_per_step(estimate)
    flags = lora_flags(line, LoraFlags(asked.slots, asked.cpu_slots, asked.max_rank))
    if server.adapters and not flags.max_rank:
        warnings.append(
            f"vLLM does not tell its --max-lora-rank, so {DEFAULT_MAX_RANK} is assumed."
        )
    output.print_warnings(warnings)
    load = running_server.describe_load(server, estimate, duration_s)
    if asked.as_json:
        note(load)
    else:
        print(load, flush=True)
    if out:
        finish(
            running_server.observe_server(server, estimate, flags, duration_s, name),
            out,
            asked.as_json,
            tokens_per_step,
        )
