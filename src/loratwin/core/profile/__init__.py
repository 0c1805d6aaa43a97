"""The stored description of one model on one GPU under one vLLM."""

from loratwin.core.profile.costs import LoadCosts, StepCosts
from loratwin.core.profile.engine import EngineSettings
from loratwin.core.profile.memory import MemoryModel, slot_rank
from loratwin.core.profile.schema import (
    CalibratedRange,
    Profile,
    Setup,
    Testbed,
    load_profile,
    shipped_names,
)
from loratwin.core.profile.shapes import ModelShape
from loratwin.core.profile.step_time import EMPTY_STEP, StepShape

__all__ = [
    "EMPTY_STEP",
    "CalibratedRange",
    "EngineSettings",
    "LoadCosts",
    "MemoryModel",
    "ModelShape",
    "Profile",
    "Setup",
    "StepCosts",
    "StepShape",
    "Testbed",
    "load_profile",
    "shipped_names",
    "slot_rank",
]
