"""Models that answer (adapters, slots, throughput) without simulating. See `docs/models.md`.

These names load and use a stored model, and import no learning library: those come with `train`.
"""

from loratwin.learn.features import FEATURES, features_of
from loratwin.learn.model import Model, Prediction, load_model

__all__ = ["FEATURES", "Model", "Prediction", "features_of", "load_model"]
