"""The line under each figure and table that says where its numbers come from."""

from loratwin.core.profile import Setup


def simulated(setup: Setup, what: str = "Simulated") -> str:
    return f"{what} by the twin of {setup.description}."


def measured(setup: Setup, what: str = "Measured") -> str:
    source = setup.origin.removeprefix("Measured by ").rstrip(".")
    return f"{what} on the real server. Source: {source}."
