"""The folder that a plan is written to, and which of the files there are an earlier plan's."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from loratwin.files import MAX_DOCUMENT_BYTES, read_bytes, read_document
from loratwin.outputs import OutputFolder, require_outside, with_contents
from loratwin.plan.deploy import routing_csv, serve_script
from loratwin.plan.rehearsal import REQUESTS_SCHEMA
from loratwin.plan.stored import load_plan
from loratwin.profile import Profile

PLAN_FILES = (
    "plan.json", "profile.json", "serve.sh", "routing.csv", "report.html", "requests.parquet",
)  # fmt: skip
# The subfolder for a plan that misses its target, where the folder holds one that meets its own.
MISSED = "missed"


def require_plan_folder(out: Path, logs: Sequence[Path], other_inputs: Sequence[Path]) -> None:
    """Refuse before planning unless a plan can be saved in `out`, whatever its verdict."""
    logs = with_contents(logs)
    for meets_target in (True, False):
        folder = plan_folder(out, meets_target)
        require_outside(folder.path, logs)
        folder.require_replaceable([*logs, *other_inputs])


def plan_folder(out: Path, meets_target: bool) -> OutputFolder:
    path = out / MISSED if not meets_target and _holds_good_plan(out) else out
    return OutputFolder(path, "plan", PLAN_FILES, _is_of_plan)


def _holds_good_plan(folder: Path) -> bool:
    path = folder.resolve() / "plan.json"
    return path.is_file() and load_plan(path).meets_target


def _is_of_plan(path: Path) -> bool:
    """Whether `path` belongs to the `plan.json` beside it."""
    plan = load_plan(path.with_name("plan.json"))
    if path.name == "plan.json":
        return True
    if path.name == "requests.parquet":
        return pq.read_schema(path).equals(REQUESTS_SCHEMA)
    if path.name == "report.html":
        return b"<title>LoRA serving plan: " in read_bytes(path, MAX_DOCUMENT_BYTES)
    if path.name == "routing.csv":
        return read_bytes(path, MAX_DOCUMENT_BYTES) == routing_csv(plan).encode()
    profile = read_document(path.with_name("profile.json"), Profile, "profile")
    if path.name == "profile.json":
        return (profile.name, profile.model.name) == (plan.profile, plan.model)
    return read_bytes(path, MAX_DOCUMENT_BYTES) == serve_script(plan, profile).encode()
