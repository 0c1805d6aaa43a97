"""The best (adapters, slots) for a scenario, and the sweep over scenarios."""

from loratwin.search.criteria import Criterion, ServedShare
from loratwin.search.grid import PAPER_GRID, Grid, grid_for, scenario_grid
from loratwin.search.optimum import TIE_SHARE, Optimum, best_cell, best_cell_exhaustive
from loratwin.search.scale import Scale, scale_for
from loratwin.search.slo import Slo
from loratwin.search.sweep import label_scenarios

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
    "label_scenarios",
    "scale_for",
    "scenario_grid",
]
