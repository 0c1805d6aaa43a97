"""The stored description of one model on one GPU under one vLLM."""

from loratwin.profile.costs import LoadCosts, StepCosts
from loratwin.profile.engine import EngineSettings
from loratwin.profile.memory import MemoryModel, slot_rank
from loratwin.profile.schema import (
    CalibratedRange,
    Profile,
    Setup,
    Testbed,
    load_profile,
    shipped_names,
)
from loratwin.profile.shapes import ModelShape
from loratwin.profile.step_time import EMPTY_STEP, StepShape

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
