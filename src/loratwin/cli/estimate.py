"""`loratwin estimate` and `loratwin gpus`: a profile without measuring, and the GPUs known."""

from pathlib import Path
from typing import Annotated

import typer

from loratwin.cli import options, output
from loratwin.cli.profile_options import ProfileChoice, chooses_profile
from loratwin.core.errors import InputError

_DESCRIBE_ANOTHER = """To describe another GPU, give --gpu-type a YAML file such as:

  like: h100-sxm        # the listed GPU that is most like it
  memory_gib: 94.5      # as vLLM logs it
  bandwidth_gb_s: 4000
  tflops: 989           # dense, in 16 bits"""


@chooses_profile("--model", "--base-model", may_be_stored=False)
def estimate(
    choice: ProfileChoice,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="[default: the profile's name, with .json]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the profile too.")] = False,
) -> None:
    """Write a profile for a GPU type and a model, without measuring."""
    from loratwin.core.estimate.budget import no_start_warnings
    from loratwin.core.profile.margin import margin_of
    from loratwin.core.progress import note
    from loratwin.core.search.cautions import estimate_warnings, missing_checkpoint, without_lora
    from loratwin.core.storage.outputs import require_replaceable_file

    if not (choice.gpu_type and choice.model):
        raise InputError("Give --gpu-type and --model. `loratwin gpus` lists the GPU types.")
    profile, _ = choice.load()
    out = out or Path(f"{profile.name}.json")
    require_replaceable_file(out, choice.input_files())
    _require_no_measured_profile(out)
    profile.save(out)
    if as_json:
        output.print_json(profile.model_dump())
    else:
        engine = profile.engine
        output.print_pairs(
            {
                "Profile": profile.description,
                "KV cache": f"{profile.kv_tokens(0, 8):,} tokens, before any slots",
                "Limits": f"max_model_len {engine.max_model_len:,}, max_num_seqs "
                f"{engine.max_sequences:,}, max_num_batched_tokens {engine.max_batched_tokens:,}",
                "Margin": f"{margin_of(profile, True).slower:.0%}, with adapters",
            }
        )
    output.print_warnings(
        estimate_warnings(profile, True)
        + missing_checkpoint(profile)
        + without_lora(profile)
        + no_start_warnings(profile)
    )
    note(f"Wrote {out}")


def _require_no_measured_profile(path: Path) -> None:
    """It took an hour of a GPU, and an estimate takes a second."""
    from loratwin.core.profile import Profile
    from loratwin.core.storage.files import read_document

    try:
        there = read_document(path, Profile, "profile") if path.is_file() else None
        is_estimate = there is None or bool(there.estimate and not there.calibrated)
    except InputError:
        is_estimate = not path.stat().st_size
    if not is_estimate:
        raise InputError(f"{path} is there, and is no estimated profile. Give another --out.")


def gpus(as_json: options.AsJson = False) -> None:
    """List the GPU types that --gpu-type knows."""
    from loratwin.core.estimate.constants import shipped_constants
    from loratwin.core.estimate.gpus import known_gpus

    with_runs = {name for site in shipped_constants().errors for name in site.gpu_types}
    if as_json:
        known = known_gpus().values()
        output.print_json([gpu.model_dump() | {"has_runs": gpu.name in with_runs} for gpu in known])
        return
    rows = [
        (
            gpu.name,
            f"{gpu.memory_gib:.2f}",
            f"{gpu.bandwidth_gb_s:,.0f}",
            f"{gpu.tflops:,.0f}",
            "NVLink" if gpu.nvlink_gb_s else "PCIe",
            gpu.lineage[-1].name if gpu.like else "its own",
            "yes" if gpu.name in with_runs else "none",
        )
        for gpu in known_gpus().values()
    ]
    headings = ("GPU type", "GiB", "GB/s", "TFLOP/s", "Link", "Kernel tables", "Real runs")
    output.print_table([headings, *rows])
    print(f"\n{_DESCRIBE_ANOTHER}")
