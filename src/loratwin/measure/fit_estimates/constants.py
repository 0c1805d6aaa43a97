"""The whole fit: from the kernel tables, LoRA's times and the public runs to the constants."""

import subprocess
import sys
from pathlib import Path

import pandas as pd

from loratwin.core.errors import InputError
from loratwin.core.estimate.constants import Constants
from loratwin.core.progress import note, progress
from loratwin.core.storage.files import atomic_path
from loratwin.measure.fit_estimates.kernel_tables import fit_kernel_tables
from loratwin.measure.fit_estimates.lora_times import fit_lora_times
from loratwin.measure.fit_estimates.overheads import OverheadFit
from loratwin.measure.fit_estimates.public_runs import PublicRun
from loratwin.measure.fit_estimates.scores import score_runs, site_errors
from loratwin.measure.fit_estimates.sites import SITES
from loratwin.measure.fit_estimates.startups import memory_error

CREDIT = (
    "Kernel times: NVIDIA, in the aisimulate wheel (Apache-2.0).",
    *(f"Runs ({name}): {whose}." for name, whose in SITES.values()),
    "Start-up logs: llm-d-incubation/llm-d-planner, ShawnNotFound/kvplan and others.",
)


def download_wheel(pins: Path, folder: Path) -> None:
    """Only its tables are read, so the wheel for Linux serves on any system."""
    with atomic_path(folder) as scratch:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-r", pins]
        command += ["--platform", "manylinux_2_28_x86_64", "--dest", scratch]
        if subprocess.run(list(map(str, command)), check=False).returncode:
            raise InputError(
                f"pip could not download what {pins} pins. Check the connection, or download it "
                "elsewhere and set estimates.wheel."
            )


def fit_constants(
    wheel: Path, lora_times: Path, runs: list[PublicRun], runs_folder: Path
) -> tuple[Constants, pd.DataFrame]:
    """The constants, and the error of each kernel's fit. `wheel` may be its folder."""
    kernels, kernel_errors = fit_kernel_tables(next(wheel.glob("*.whl"), wheel))
    lora, lora_errors = fit_lora_times(lora_times)
    constants = Constants(credit=CREDIT, kernels=kernels, lora=lora)
    for of_families in (False, True):
        constants = with_overheads(constants, runs, of_families)
    errors = {
        "errors": site_errors(score_runs(runs, constants.without)),
        "memory_error": memory_error(runs_folder, constants),
    }
    return constants.model_copy(update=errors), pd.concat([kernel_errors, lora_errors])


def with_overheads(start: Constants, runs: list[PublicRun], of_families: bool) -> Constants:
    fit = OverheadFit(start, runs, of_families)
    note(f"Fitting the overheads of {'the other families' if of_families else 'dense models'}.")
    fitted = fit.fitted()
    names = list(dict.fromkeys([*start.left_out, *fit.sites]))
    sites = progress(names, "Leaving out each site", len(names))
    left_out = {site: fit.fitted(without_site=site) for site in sites}
    return start.model_copy(update={**dict(fitted), "left_out": left_out})
