"""The best (adapters, slots) for a scenario."""

from loratwin.core.search.criteria import Criterion, ServedShare
from loratwin.core.search.grid import PAPER_GRID, Grid, grid_for, scenario_grid
from loratwin.core.search.optimum import TIE_SHARE, Optimum, best_cell, best_cell_exhaustive
from loratwin.core.search.scale import Scale, scale_for
from loratwin.core.search.slo import Slo

__all__ = [
    "PAPER_GRID",
    "TIE_SHARE",
    "Criterion",
    "Grid",
    "Optimum",
    "Scale",
    "ServedShare",
    "Slo",
    "best_cell",
    "best_cell_exhaustive",
    "grid_for",
    "scale_for",
    "scenario_grid",
]
