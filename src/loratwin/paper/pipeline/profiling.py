"""Whether a run measures a testbed, which model it takes, and where the results go."""

import os
from pathlib import Path
from typing import Any

from loratwin.measure.live import ProfilingSettings, default_model, plan_starts, visible_gpus
from loratwin.measure.live.journal import settings_digest
from loratwin.measure.live.models import DEFAULT_MODELS

AUTO = "auto"
_SEEN = "LORATWIN_SEEN_GPU_GIB"


def seen_gpu_gib(is_main_process: bool) -> float | None:
    """The memory of the first GPU where Snakemake was started, or None if there is no GPU.

    A cluster job reads the Snakefile again on other hardware, and must arrive at the same rules.
    """
    if is_main_process or _SEEN not in os.environ:
        gpus = visible_gpus()
        os.environ[_SEEN] = str(gpus[0].memory_gib) if gpus else ""
    return float(os.environ[_SEEN]) if os.environ[_SEEN] else None


def measures_on_this_node(workflow: Any) -> bool:
    """False on a login node that submits jobs, and inside those jobs.

    Snakemake knows its executor only once it has read the rules, so call this from a lambda.
    """
    return workflow.is_main_process and workflow.local_exec


def builds_for_this_node(workflow: Any) -> bool:
    """Named as the target, `build_vllm` prepares for another node."""
    return measures_on_this_node(workflow) and "build_vllm" not in workflow.dag_settings.targets


def with_model(
    settings: ProfilingSettings, results: Path, gpu_gib: float | None
) -> ProfilingSettings:
    """Replace `model: auto` by the largest built-in shape that fits."""
    if settings.model != AUTO:
        return settings
    choices = {name: settings.model_copy(update={"model": name}) for name in DEFAULT_MODELS}
    if settings.device == "cpu":
        return choices["micro"]
    if gpu_gib is not None:
        return choices[default_model(gpu_gib * settings.gpus)]
    # A login node carries on with the shape that a GPU node chose.
    begun = (each for each in choices.values() if work_folder(each, results).is_dir())
    return next(begun, choices[ProfilingSettings().model])


def work_folder(settings: ProfilingSettings, results: Path) -> Path:
    """One for each choice of settings, so that going back to an earlier one measures nothing."""
    return results / settings.name / "profiling" / settings_digest(settings)


def unfinished_starts(settings: ProfilingSettings, results: Path) -> list[str]:
    folder = work_folder(settings, results)
    names = (start.name for start in plan_starts(settings))
    return [name for name in names if not (folder / f"{name}.json").exists()]
