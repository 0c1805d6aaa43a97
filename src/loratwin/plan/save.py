"""Writing all the files of a plan."""

from pathlib import Path

from loratwin.core.estimate.lora_modules import with_slots_for
from loratwin.core.profile import Profile
from loratwin.core.storage.files import write_text
from loratwin.core.traces import TrafficLog
from loratwin.plan.deploy import deploy_files
from loratwin.plan.folder import check_folder, plan_folder
from loratwin.plan.page.render import report_html
from loratwin.plan.requests_file import save_requests
from loratwin.plan.stored import Check, Plan


def save_plan(plan: Plan, profile: Profile, log: TrafficLog, folder: str | Path) -> Path:
    """Write all of the files or none, and return the folder that holds them.

    A plan that misses its target goes to `missed/` in `folder`, if a good one is there.
    """
    profile = with_slots_for(profile, log.modules)
    destination = plan_folder(Path(folder), plan.meets_target)
    with destination.replacing() as scratch:
        write_text(scratch / "report.html", report_html(plan, profile, log))
        for name, text in deploy_files(plan, profile).items():
            write_text(scratch / name, text)
        for script in scratch.glob("*.sh"):
            readable = script.stat().st_mode & 0o444
            script.chmod(script.stat().st_mode | readable >> 2)  # whoever may read it may run it
        if plan.gpus:
            save_requests(plan, profile, log, scratch / "requests.parquet")
        profile.save(scratch / "profile.json")
        plan.save(scratch / "plan.json")
    return destination.path


def save_check(check: Check, profile: Profile, log: TrafficLog, folder: Path) -> None:
    with check_folder(folder).replacing() as scratch:
        write_text(scratch / "report.html", report_html(check, profile, log))
        check.save(scratch / "check.json")
