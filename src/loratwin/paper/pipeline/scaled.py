"""The config's values, scaled to a testbed. Jobs do this, since it takes the profile."""

from typing import TypeVar

from pydantic import ValidationError

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.search import scale_for
from loratwin.core.storage.files import first_problem
from loratwin.paper.pipeline.settings import SCALABLE, FigureSettings, SweepSettings

Section = TypeVar("Section", SweepSettings, FigureSettings)


def scaled(section: Section, profile: Profile) -> Section:
    scale, fields = scale_for(profile), section.model_dump()
    for key in set(SCALABLE) - set(section.as_given):
        if key == "rates_per_s":
            fields[key] = scale.rates_per_s(fields[key])
        elif isinstance(fields[key], int):
            fields[key] = scale.count(fields[key])
        else:
            fields[key] = scale.counts(fields[key])
    try:
        return section.model_validate(fields)
    except ValidationError as error:
        raise InputError(
            f"Scaled to the capacity of {profile.name}, the config fails: {first_problem(error)}. "
            "Give that testbed its own rates_per_s, adapters and slots."
        ) from None


def sweep_for(profile: Profile, sweep_json: str) -> SweepSettings:
    return scaled(SweepSettings.model_validate_json(sweep_json), profile)
