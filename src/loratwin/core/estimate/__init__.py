"""A profile from a GPU's data sheet and a model's config, without measuring."""

from loratwin.core.estimate.profile import estimate_profile

__all__ = ["estimate_profile"]
