"""The public names of `docs/models.md`, which use a stored model without a learning library."""

from loratwin.paper.learn.features import FEATURES, features_of
from loratwin.paper.learn.model import Model, Prediction, load_model

__all__ = ["FEATURES", "Model", "Prediction", "features_of", "load_model"]
