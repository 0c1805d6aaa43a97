"""What a figure's job draws, from its input files and its part of the config."""

from pathlib import Path

from loratwin.core.profile import load_profile
from loratwin.measure import Measurements
from loratwin.paper.pipeline.settings import FigureSettings, scaled, sweep_for
from loratwin.paper.report.inputs import FigureInputs


def load_figure_inputs(
    profile_path: str | Path,
    measurements: str | Path | None,
    sweep_json: str,
    figures_json: str,
    seed: int,
) -> FigureInputs:
    profile = load_profile(profile_path)
    sweep = sweep_for(profile, sweep_json)
    figures = scaled(FigureSettings.model_validate_json(figures_json), profile)
    return FigureInputs(
        profile,
        Measurements.load(measurements) if measurements else None,
        **figures.model_dump(exclude={"as_given"}),
        all_ranks=sorted(sweep.ranks),
        all_adapters=sorted(sweep.adapters),
        all_slots=sorted(sweep.slots),
        served_share=sweep.served_share,
        duration_s=sweep.duration_s,
        seed=seed,
    )
