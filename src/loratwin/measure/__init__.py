"""Measurements of a real server, and the ways to get them."""

from loratwin.measure.measurements import Measurements

__all__ = ["Measurements"]
