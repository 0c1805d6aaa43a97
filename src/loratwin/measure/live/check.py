"""Whether this node can run the plan, asked before vLLM is installed. See docs/gpu-node.md."""

from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.measure.live import check_gpus
from loratwin.measure.live.check_compiler import check_compiler
from loratwin.measure.live.check_host import check_disks, check_host_memory
from loratwin.measure.live.finding import Finding, require_passed
from loratwin.measure.live.gpus import Gpu, any_claimed, usable_devices
from loratwin.measure.live.models import model_shape
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.start_plan import Start, plan_starts


def check_node(settings: ProfilingSettings, starts: list[Start], work: Path) -> list[Gpu]:
    """The devices that `starts` may use. Raises an error with a line for each failed check."""
    findings, devices = _inspect(settings, starts, work)
    require_passed(findings)
    return devices


def report_node(settings: ProfilingSettings, work: Path) -> None:
    """Check the node for the whole plan, and also print the checks that it passes."""
    findings, _ = _inspect(settings, plan_starts(settings), work)
    print(*(finding for finding in findings if not finding.mend), sep="\n", flush=True)
    require_passed(findings)
    print("This node passes every check.")


def _inspect(
    settings: ProfilingSettings, starts: list[Start], work: Path
) -> tuple[list[Finding], list[Gpu]]:
    model_shape(settings.model)  # a wrong model is no fault of the node
    try:
        findings, devices = _inspect_devices(settings)
    except InputError as error:
        seen, _, mend = str(error).rpartition(". ")
        findings, devices = [Finding("GPU", seen, mend)], []
    findings.append(check_host_memory(settings, starts, may_wait=any_claimed(devices)))
    findings += check_disks(settings, work)
    if settings.gpus:  # the CPU server has no Triton, and its build checks for g++
        findings += check_compiler(settings)
    return findings, devices


def _inspect_devices(settings: ProfilingSettings) -> tuple[list[Finding], list[Gpu]]:
    devices = usable_devices(settings.gpus)
    if not settings.gpus:
        return [], devices
    free_memory, usable = check_gpus.check_free_memory(settings, devices)
    findings = [
        check_gpus.check_driver(settings),
        check_gpus.check_capability(settings, devices[0]),
        check_gpus.check_weights(settings, devices[0]),
        free_memory,
    ]
    return findings, usable
