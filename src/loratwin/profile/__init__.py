"""The stored description of one model on one GPU under one vLLM."""

from loratwin.profile.costs import LoadCosts, StepCosts
from loratwin.profile.engine import EngineSettings
from loratwin.profile.memory import MemoryModel, ModelShape, slot_rank
from loratwin.profile.step_time import StepShape
from loratwin.profile.stored import CalibratedRange, Profile, Testbed, load_profile, shipped_names

__all__ = [
    "CalibratedRange",
    "EngineSettings",
    "LoadCosts",
    "MemoryModel",
    "ModelShape",
    "Profile",
    "StepCosts",
    "StepShape",
    "Testbed",
    "load_profile",
    "shipped_names",
    "slot_rank",
]
