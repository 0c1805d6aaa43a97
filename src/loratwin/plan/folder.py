"""The folder that a plan is written to, and which of the files there are an earlier plan's."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile, load_profile
from loratwin.core.storage.files import MAX_DOCUMENT_BYTES, read_bytes, read_document
from loratwin.core.storage.outputs import OutputFolder, require_outside, with_contents
from loratwin.plan.deploy import deploy_files
from loratwin.plan.requests_file import REQUESTS_SCHEMA
from loratwin.plan.stored import Check, Plan, load_plan

PLAN_FILES = (
    "plan.json", "profile.json", "serve.sh", "routing.csv", "report.html", "requests.parquet",
    "litellm.yaml", "kubernetes.yaml", "gateway.yaml", "keda.yaml", "rollout.sh",
)  # fmt: skip
# The subfolder for a plan that misses its target, where the folder holds one that meets its own.
MISSED = "missed"


def open_plan(path: Path) -> tuple[Plan, Profile | None]:
    """From its folder or its `plan.json`, with the profile that lies beside it."""
    path = path / "plan.json" if path.is_dir() else path
    plan, beside = load_plan(path), path.with_name("profile.json")
    return plan, load_profile(beside) if beside.exists() else None


def open_answer(path: Path) -> Plan:
    """A plan or a check, from its folder or its file."""
    if path.is_dir():
        found = [each for each in (path / "check.json", path / "plan.json") if each.exists()]
        if len(found) != 1:
            has = "both check.json and" if found else "neither check.json nor"
            raise InputError(f"{path} has {has} plan.json. Give one such file.")
        path = found[0]
    return read_document(path, Check, "plan or check")


def check_folder(out: Path) -> OutputFolder:
    return OutputFolder(out, "check", ("check.json", "report.html"), _is_of_check)


def require_check_folder(out: Path, logs: Sequence[Path], other_inputs: Sequence[Path]) -> None:
    logs = with_contents(logs)
    require_outside(out, logs)
    check_folder(out).require_replaceable([*logs, *other_inputs])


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
        return pq.read_schema(path).names[:5] == REQUESTS_SCHEMA.names
    if path.name == "report.html":
        return b"<title>LoRA serving plan: " in read_bytes(path, MAX_DOCUMENT_BYTES)
    profile = read_document(path.with_name("profile.json"), Profile, "profile")
    if path.name == "profile.json":
        return (profile.name, profile.model.name) == (plan.profile, plan.model)
    text = deploy_files(plan, profile).get(path.name)
    return text is not None and read_bytes(path, MAX_DOCUMENT_BYTES) == text.encode()


def _is_of_check(path: Path) -> bool:
    read_document(path.with_name("check.json"), Check, "check")
    return path.name == "check.json" or b"<title>LoRA serving check: " in read_bytes(
        path, MAX_DOCUMENT_BYTES
    )
