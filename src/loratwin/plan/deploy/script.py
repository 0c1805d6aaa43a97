"""`serve.sh`, which starts a plan's servers and warms their adapters."""

import re
import shlex
from importlib.resources import files

from jinja2 import StrictUndefined, Template

from loratwin.core.profile import Profile
from loratwin.plan.serve_flags import ASSUMED_FOLDER, FIRST_PORT, serve_words
from loratwin.plan.stored import Plan
from loratwin.plan.wording import target_text, unit, verdict


def serve_script(plan: Plan, profile: Profile) -> str:
    """A plan of format 1 gets the bare lines that it was written with."""
    lines = comments(heading(plan, profile))
    if plan.format_version == 1:
        lines[2:] = [
            "# Run each line on a GPU of its own. routing.csv says where to send each adapter."
        ]
    if any(adapter.path is None for adapter in plan.adapters):
        lines.append(f"# Adapters whose place is not known are taken to be in {ASSUMED_FOLDER}/.")
    if plan.format_version > 1:
        lines = ["#!/bin/sh", *lines, _starter(plan, profile) if plan.gpus else "exit 1"]
    for number in range(len(plan.gpus)):
        lines += ["", f"# {unit(plan)} {number}", shlex.join(serve_words(plan, profile, number))]
    return "\n".join([*lines, ""])


def heading(plan: Plan, profile: Profile) -> list[str]:
    return [
        f"{verdict(plan)} Simulated on the profile {plan.profile!r}.",
        f"The target: {target_text(plan)}.",
        f"It is for vLLM {vllm_release(profile)}.",
        *([plan.basis] if plan.basis else []),
    ]


def comments(sentences: list[str]) -> list[str]:
    """No line break in a name can end one."""
    return ["# " + "".join(c if c.isprintable() else " " for c in text) for text in sentences]


def vllm_release(profile: Profile) -> str:
    """Without the name of a build, and safe in a shell or an image's tag."""
    return (
        re.sub(r"[^\w.-]", "_", profile.engine.vllm_version.partition("+")[0], flags=re.ASCII)
        or "unknown"
    )


def warm_up_code() -> str:
    return _own_file("warm_up.py")


def _starter(plan: Plan, profile: Profile) -> str:
    return Template(_own_file("serve.sh.jinja"), undefined=StrictUndefined).render(
        servers=len(plan.gpus),
        gpus_each=plan.gpus_per_server,
        own_gpus=f"{plan.gpus_per_server} GPUs" if plan.gpus_per_server > 1 else "a GPU",
        first_port=FIRST_PORT,
        version=vllm_release(profile),
        warm_up=warm_up_code().rstrip(),
    )


def _own_file(name: str) -> str:
    return files("loratwin.plan.deploy").joinpath(name).read_text("utf-8")
