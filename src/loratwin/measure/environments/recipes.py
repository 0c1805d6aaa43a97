"""Which environments there are, and where their pinned packages are listed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loratwin.core.errors import InputError

PROFILING_VERSION = "0.32.0"

_PINS_IN_WHEEL = Path(__file__).parent / "pins"
_PINS_IN_CHECKOUT = Path(__file__).parents[4] / "envs" / "vllm"


@dataclass(frozen=True)
class Recipe:
    name: str
    vllm_version: str
    kind: Literal["gpu server", "cpu server", "scheduler"]

    @property
    def size_gib(self) -> float:
        """Once installed. The others are larger too if pip offers them no CPU build of torch."""
        return 9 if self.kind == "gpu server" else 2

    @property
    def pins(self) -> Path:
        folder = _PINS_IN_WHEEL if _PINS_IN_WHEEL.is_dir() else _PINS_IN_CHECKOUT
        return folder / f"{self.name}.txt"


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("server-gpu", PROFILING_VERSION, "gpu server"),
        Recipe("server-cpu", PROFILING_VERSION, "cpu server"),
        Recipe("scheduler-0.8.5", "0.8.5", "scheduler"),
        Recipe("scheduler-0.32.0", "0.32.0", "scheduler"),
        Recipe("scheduler-0.35.0", "0.35.0", "scheduler"),
        Recipe("scheduler-0.36.0", "0.36.0", "scheduler"),
    )
}


def find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise InputError(f"Unknown environment {name!r}. Give one of: {', '.join(RECIPES)}.")
    return RECIPES[name]
