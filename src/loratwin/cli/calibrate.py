"""`loratwin calibrate`: an estimate, corrected by a log or by a benchmark's results."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loratwin.cli import options, output
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.cli.traffic_options import TrafficChoice, reads_traffic
from loratwin.core.errors import InputError, require_whole
from loratwin.core.progress import note

if TYPE_CHECKING:
    from loratwin.core.estimate.serve_line import ServeLine
    from loratwin.core.profile import Profile
    from loratwin.core.twin import ServerConfig
    from loratwin.measure import Measurements
    from loratwin.measure.observation import Observation

_MOST_OBSERVATIONS = 100


@chooses_profile("--model", "--base-model", may_be_stored=False)
@reads_traffic
def calibrate(
    choice: ProfileChoice,
    source: TrafficChoice,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the profile.")] = Path("calibrated"),
    serve: options.Serve = None,
    slots: options.Slots = None,
    max_loras: options.MaxLoras = None,
    cpu_slots: options.MaxCpuLoras = None,
    max_rank: options.MaxLoraRank = None,
    kv_tokens: Annotated[
        int | None, typer.Option(help="The KV cache size in vLLM's log.  [default: estimated]")
    ] = None,
    metrics: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The server's saved /metrics, for --tokens-per-step."),
    ] = None,
    name: options.ProfileName = "calibrated",
    as_json: options.AsJson = False,
    prefix_caching: options.PrefixCaching = None,
) -> None:
    """Correct an estimate from one server's measured latencies, without sending it anything.

    Give logs with ttft_ms, or the results of `vllm bench serve`, GuideLLM or AIPerf.
    """
    from loratwin.core.estimate.serve_line import LoraFlags, lora_flags
    from loratwin.core.profile.observed_cache import tokens_for_a_logged_one, with_kv_tokens
    from loratwin.core.twin import ServerConfig
    from loratwin.measure import Measurements
    from loratwin.measure.observation import with_held_out
    from loratwin.measure.observe.metrics import with_counted_gain
    from loratwin.measure.output_folders import require_calibration_folder

    choice.require_gpu_type()
    estimate, warnings, line = choice.load_served(serve)
    estimate = estimate.with_prefix_caching(prefix_caching)
    flags = lora_flags(line, LoraFlags(slots, cpu_slots, max_rank), max_loras)
    config = ServerConfig(flags.slots or 0, flags.cpu_slots, flags.max_rank, cold_start=False)
    require_calibration_folder(out, source.log_files, [*choice.input_files(), *source.other_files])
    found = [
        each for path in source.traffic for each in _read(path, source, estimate, config, line)
    ]
    if len(found) > _MOST_OBSERVATIONS:
        raise InputError(
            f"The files give {len(found)} observations. Give at most {_MOST_OBSERVATIONS}, or a "
            "folder that holds the parts of one log."
        )
    rank = config.max_rank or max(max(each.traffic.ranks, default=1) for each in found)
    if kv_tokens is not None:
        require_whole("--kv-tokens", kv_tokens, estimate.engine.block_tokens, 2**40)
        kv_tokens = round(kv_tokens * tokens_for_a_logged_one(estimate))
        estimate = with_kv_tokens(estimate, [(config.slots, rank, kv_tokens)])
    estimate = with_counted_gain(estimate, found, metrics)
    found = [each._replace(config=replace(each.config, max_rank=int(rank))) for each in found]
    origin = "An estimate that loratwin corrected by a server's recorded latencies."
    output.print_warnings(warnings)
    finish(Measurements.of_observations(estimate, with_held_out(found), name, origin), out, as_json)


def finish(
    measurements: "Measurements", out: Path, as_json: bool, tokens_per_step: float | None = None
) -> None:
    """Calibrate on observations, save the profile, and say how far it can be trusted.

    `tokens_per_step` is that of the user's traffic, if the observations had other traffic.
    """
    from loratwin.measure.calibrate.calibration import calibrate_and_compare
    from loratwin.measure.calibrate.validation import OUTSIDE_ERRORS, costs_text, errors_on_held_out
    from loratwin.measure.output_folders import save_calibration

    profile, compared = calibrate_and_compare(measurements)
    profile = profile.with_tokens_per_step(tokens_per_step)
    gain = {"tokens_per_step": profile.tokens_per_step} if profile.speculation else {}
    save_calibration(profile, compared, out)
    before, after = errors_on_held_out(compared, "estimated"), profile.held_out_errors
    if as_json:
        errors = {"held_out_errors": after, "estimate_errors": before}
        output.print_json({"cost_basis": profile.cost_basis, **gain, **errors})
    else:
        texts = costs_text(profile) | (
            {"tokens a step": f"{profile.tokens_per_step}"} if gain else {}
        )
        output.print_pairs({kind.capitalize(): text for kind, text in texts.items()})
        rows = [
            (OUTSIDE_ERRORS[key][0], f"{before[key]:.1f}%", f"{after[key]:.1f}%") for key in after
        ]
        if rows:
            print()
            output.print_table([("Error on held-out runs", "Estimate", "Calibrated"), *rows])
    say = note if as_json else print
    say(f"\nWrote {out / 'profile.json'}. Give it to other commands as --profile.")


def _read(
    path: Path,
    source: TrafficChoice,
    estimate: "Profile",
    config: "ServerConfig",
    line: "ServeLine | None" = None,
) -> list["Observation"]:
    """Each argument is a recording of its own, since benchmarks do not share a clock."""
    from loratwin.core.estimate.server import DEFAULT_MAX_RANK
    from loratwin.core.traces.names import Naming
    from loratwin.measure.observe.logs import LEAST_REQUESTS, observations_of
    from loratwin.measure.observe.summaries import read_summaries

    files = sorted(path.rglob("*.json*")) if path.is_dir() else [path]
    if summaries := [(file.name, each) for file in files for each in read_summaries(file)]:
        naming = Naming(estimate.model.name, {}, aliases=line.base_names if line else ())
        names = {name for _, each in summaries for name in each.models}
        named = sum(not naming.means_base_model(name) for name in names)
        adapters = source.spread or (named if config.slots else 0)
        _require_slots(path, config, adapters)
        if config.slots and not adapters:
            note(f"{path} is taken to have used no adapter. If it used N, give --spread N.")
        config = replace(config, max_rank=config.max_rank or source.rank or DEFAULT_MAX_RANK)
        runs = [
            each.observation(name, config, adapters, source.shared_prefix)
            for name, each in summaries
        ]
        if bare := [each.name for each in runs if not each.figures]:
            raise InputError(f"{bare[0]} has no TTFT, TPOT or throughput. Give a finished result.")
        return runs
    log = replace(source, traffic=[path]).read(
        estimate, None, line, with_latencies=True, as_served=True
    )
    for sentence in log.notes:
        note(f"{path}: {sentence}")
    _require_slots(path, config, len(log.names))
    if (rank := max(log.ranks, default=0)) > (config.max_rank or rank):
        raise InputError(
            f"{path} has an adapter of rank {rank}. Raise --max-lora-rank, or give --rank."
        )
    found = observations_of(log, config, path.name)
    if not found:
        raise InputError(
            f"{path} has no measured latencies in most rows. Give the columns ttft_ms and tpot_ms "
            f"or e2e_ms for {LEAST_REQUESTS} or more requests, or map yours with --columns."
        )
    return found


def _require_slots(path: Path, config: "ServerConfig", adapters: int) -> None:
    if adapters and not config.slots:
        raise InputError(f"{path} has requests to adapters. Give the server's --max-loras.")
