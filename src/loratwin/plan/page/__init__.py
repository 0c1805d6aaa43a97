"""A plan's `report.html`: `render.py` fills the template, and `charts.py` draws for it."""
