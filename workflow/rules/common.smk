# The checked config, and the names and helpers that every rule file shares.
#
# A rule for one testbed has the wildcard {testbed}, writes under TESTBED, and gives `log`,
# `conda` and `params.code`. A target such as `fig1` is a rule whose input is `for_testbeds(...)`.

import json
import os
import re
import sys
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.measure.published import PUBLISHED_TESTBEDS
from loratwin.paper.pipeline.config import DOWNLOAD, TESTBED_NAME, checked_config
from loratwin.paper.pipeline.digests import PACKAGE, code_digest, source_digest
from loratwin.paper.pipeline.job import shell_safe_python
from loratwin.paper.pipeline.profiling import AUTO, seen_gpu_gib
from loratwin.paper.pipeline.project import own_or_shipped
from loratwin.paper.pipeline.record import write_record
from loratwin.paper.pipeline.snapshot import EXTRACTS, deciding_settings
from loratwin.core.profile.schema import SHIPPED_FOLDER

try:
    CONFIG = checked_config(config, seen_gpu_gib(workflow.is_main_process))
    sys.executable = shell_safe_python(sys.executable)
except InputError as error:
    print(error, file=sys.stderr)
    sys.exit(1)

EXPECTED = own_or_shipped("results/expected")
CONDA_ENV = str(own_or_shipped("envs/loratwin.yaml").absolute())
# For the post-deploy script, which runs from a copy and cannot find the pins beside it.
os.environ.update(LORATWIN_PINS=str(own_or_shipped("envs/requirements.txt")))
TESTBEDS = [testbed.name for testbed in CONFIG.testbeds]
PUBLISHED = [testbed.name for testbed in CONFIG.testbeds if testbed.is_shipped and CONFIG.published]
CALIBRATED = PUBLISHED + [
    testbed.name for testbed in CONFIG.testbeds if testbed.measurements or testbed.is_profiled
]
ESTIMATED = [testbed.name for testbed in CONFIG.testbeds if testbed.estimate]
STORED = [name for name in TESTBEDS if name not in CALIBRATED + ESTIMATED]
TRACED = [testbed.name for testbed in CONFIG.testbeds if testbed.trace]

RESULTS = str(CONFIG.results)
LOGS = f"{RESULTS}/logs"
DOWNLOADED = f"{RESULTS}/published/repository"
IMPORTED = f"{RESULTS}/published/measurements"
COLLECTED = f"{RESULTS}/{CONFIG.profiling.name}/measurements"
TESTBED = f"{RESULTS}/{{testbed}}"
TESTBED_LOGS = f"{LOGS}/{{testbed}}"
STUDY = f"{RESULTS}/studies/{{study}}"
STUDY_FOLDER = PACKAGE / "paper" / "studies"
OWN_STUDIES = {path.stem: path for path in sorted(Path("studies").glob("[!_.]*.py"))}
PROFILE = f"{TESTBED}/profile.json"
LABELS = f"{TESTBED}/labels.csv"
VALIDATION = f"{TESTBED}/validation.csv"
# An input of every rule that simulates, so that the twin is compiled once. It must not be
# ancient(): Snakemake then skips the checks of those rules whenever compile_twin reruns.
COMPILED = f"{RESULTS}/twin_compiled.flag"
# A priority. Long jobs go first, so that short ones keep every core busy at the end.
LONG_JOB = 1

FOUND_NO_GPU = config["measure"] == AUTO and not CONFIG.measure
if workflow.is_main_process and FOUND_NO_GPU and CONFIG.profiling.model != AUTO:
    print(
        "No GPU is visible, so profiling.model is not measured. From a login node, add "
        "--config measure=true.",
        file=sys.stderr,
    )


wildcard_constraints:
    testbed=TESTBED_NAME,
    shard=r"\d+",


def settings(wildcards):
    """The testbed's own config: `.sweep` and `.figures`."""
    return CONFIG.testbed(wildcards.testbed)


def summaries(name):
    """The paper's runs on one of its testbeds: imported in this run, or as shipped."""
    return f"{IMPORTED}/{name}" if name in PUBLISHED else str(own_or_shipped(f"resources/{name}"))


def measurements(wildcards):
    """The testbed's folder of measurements, or [] if it has none."""
    testbed = settings(wildcards)
    if testbed.is_shipped and testbed.name in PUBLISHED_TESTBEDS:
        return summaries(testbed.name)
    if testbed.is_profiled:
        return COLLECTED
    return str(own_or_shipped(testbed.measurements)) if testbed.measurements else []


def like_measurements(wildcards):
    """Those that can stand beside simulated results, which a trace's lengths rule out."""
    return [] if settings(wildcards).trace else measurements(wildcards)


def trace_files(wildcards):
    return settings(wildcards).trace.files if settings(wildcards).trace else []


def profile_settings(wildcards):
    return settings(wildcards).model_dump(mode="json", include={"estimate", "trace"})


def stored_profile(wildcards):
    return str(settings(wildcards).profile or SHIPPED_FOLDER / f"{wildcards.testbed}.json")


def estimate_files(wildcards):
    """The files on this machine that describe an estimated testbed's GPU and model."""
    paths = [Path(settings(wildcards).estimate[key]).expanduser() for key in ("gpu_type", "model")]
    return [path for path in (*paths, paths[1] / "config.json") if path.is_file()]


def public_runs(wildcards):
    if CONFIG.estimates.runs is None:
        sys.exit(
            "This target needs the public runs: add --config 'estimates={runs: FOLDER}'. "
            "docs/maintaining.md describes the folder."
        )
    return CONFIG.estimates.runs


def any_of(names):
    """A wildcard constraint that admits only `names`."""
    return "|".join(map(re.escape, sorted(names))) or "(?!)"


def sweep_json(wildcards):
    """The testbed's sweep before scaling. A script passes it to `sweep_for` with the profile."""
    return settings(wildcards).sweep.model_dump_json()


def view(wildcards):
    """What the figures take from the config: the last arguments of `load_figure_inputs`."""
    # The number of shards changes no figure.
    sweep = settings(wildcards).sweep.model_copy(update={"shards": 1})
    return {
        "sweep_json": sweep.model_dump_json(),
        "figures_json": settings(wildcards).figures.model_dump_json(),
        "seed": CONFIG.seed,
    }


def code_of(script, *modules):
    """Changes with workflow/scripts/`script`, the package code that it imports, and `modules`."""
    path = Path("workflow", "scripts", script)
    return code_digest(ROOT / path if (ROOT / path).exists() else path, modules)


def for_testbeds(files):
    return expand(files, testbed=TESTBEDS)


def in_report(path, name, category):
    """An output that `snakemake --report` shows, captioned by workflow/captions/`name`.rst."""
    labels = {"result": name, "testbed": "{testbed}"}
    return report(path, caption=f"../captions/{name}.rst", category=category, labels=labels)


def figure_files(name, category):
    """What `save_figure` writes. Use as `output: **figure_files(...)`."""
    stem = f"{TESTBED}/figures/{name}"
    png = in_report(f"{stem}.png", name, category)
    return {"pdf": f"{stem}.pdf", "png": png, "csv": f"{stem}.csv"}


def table_files(name, category):
    """What `save_table` writes. Use as `output: **table_files(...)`."""
    stem = f"{TESTBED}/tables/{name}"
    csv = in_report(f"{stem}.csv", name, category)
    return {"csv": csv, "md": f"{stem}.md", "tex": f"{stem}.tex"}


def study_profile(name):
    return PROFILE.format(testbed=name) if name in PUBLISHED else SHIPPED_FOLDER / f"{name}.json"


def study_source(name):
    """The user's file of that study, or else the package's."""
    return OWN_STUDIES.get(name) or STUDY_FOLDER / f"{name.removeprefix('study_')}.py"


def study_files():
    """What `Finding.save` writes. Use as `output: **study_files()`."""
    shown = {"figure": f"{STUDY}.png", "table": f"{STUDY}_table.csv"}
    files = {suffix: f"{STUDY}.{suffix}" for suffix in ("pdf", "csv")}
    files |= {suffix: f"{STUDY}_table.{suffix}" for suffix in ("md", "tex")}
    for result, path in shown.items():
        labels = {"study": "{study}", "result": result}
        files[result] = report(path, "../captions/study.rst", "Studies", labels=labels)
    return files
