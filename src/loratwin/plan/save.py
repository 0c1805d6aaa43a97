"""Writing all the files of a plan."""

from pathlib import Path

from loratwin.files import write_text
from loratwin.plan.deploy import routing_csv, serve_script
from loratwin.plan.folder import plan_folder
from loratwin.plan.page.render import report_html
from loratwin.plan.rehearsal import save_requests
from loratwin.plan.stored import Plan
from loratwin.profile import Profile
from loratwin.traces import TrafficLog


def save_plan(plan: Plan, profile: Profile, log: TrafficLog, folder: str | Path) -> Path:
    """Write all of the files or none, and return the folder that holds them.

    A plan that misses its target goes to `missed/` in `folder`, if a good one is there.
    """
    destination = plan_folder(Path(folder), plan.meets_target)
    with destination.replacing() as scratch:
        write_text(scratch / "report.html", report_html(plan, profile, log))
        write_text(scratch / "serve.sh", serve_script(plan, profile))
        write_text(scratch / "routing.csv", routing_csv(plan))
        if plan.gpus:
            save_requests(plan, profile, log, scratch / "requests.parquet")
        profile.save(scratch / "profile.json")
        plan.save(scratch / "plan.json")
    return destination.path
