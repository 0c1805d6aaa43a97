"""The line under each figure and table that says where its numbers come from."""

from loratwin.profile import Testbed


def describe(testbed: Testbed) -> str:
    return f"{testbed.model.name} on {testbed.device}, vLLM {testbed.engine.vllm_version}"


def simulated(testbed: Testbed, what: str = "Simulated") -> str:
    return f"{what} by the twin of {describe(testbed)}."


def measured(testbed: Testbed, what: str = "Measured") -> str:
    source = testbed.origin.removeprefix("Measured by ").rstrip(".")
    return f"{what} on the real server. Source: {source}."


def lines_and_points(testbed: Testbed, has_points: bool) -> str:
    if not has_points:
        return f"{simulated(testbed)} No measurements are drawn."
    return f"{simulated(testbed, 'Lines: simulated')} {measured(testbed, 'Points: measured')}"
