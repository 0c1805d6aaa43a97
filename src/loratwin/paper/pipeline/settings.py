"""The sections of the config that a testbed may override, and their scaling to its capacity."""

import math
from typing import Annotated, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, Field, ValidationError, model_validator

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.search.criteria import Criterion, ServedShare
from loratwin.core.search.slo import SloInConfig
from loratwin.core.storage.files import Frozen, first_problem
from loratwin.core.workload.requests import MAX_ADAPTERS, MAX_DURATION_S, MAX_RANK, MAX_REQUESTS
from loratwin.core.workload.synthetic import MAX_RATE_PER_S
from loratwin.paper.scale import scale_for

RATES_PER_SCENARIO = 3
# The keys that scale to a testbed's capacity, unless the section's `as_given` lists them.
Scalable = Literal["rates_per_s", "adapters", "slots"]
SCALABLE: tuple[Scalable, ...] = get_args(Scalable)


def distinct(values: tuple) -> tuple:
    if len(set(values)) < len(values):
        raise ValueError("lists a value twice")
    return values


Rate = Annotated[float, Field(gt=0, le=MAX_RATE_PER_S)]
Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]
Count = Annotated[int, Field(ge=1, le=MAX_ADAPTERS)]
Counts = Annotated[tuple[Count, ...], Field(min_length=1), AfterValidator(distinct)]


class SweepSettings(Frozen):
    rates_per_s: Annotated[
        tuple[Rate, ...],
        Field(min_length=RATES_PER_SCENARIO, max_length=40),
        AfterValidator(distinct),
    ]
    ranks: Annotated[tuple[Rank, ...], Field(min_length=1, max_length=8), AfterValidator(distinct)]
    adapters: Counts
    slots: Counts
    served_share: float = Field(ge=0.01, le=1)
    slo: SloInConfig | None = None
    duration_s: float = Field(ge=1, le=MAX_DURATION_S)
    shards: int = Field(ge=1, le=1000)
    as_given: tuple[Scalable, ...] = ()

    @model_validator(mode="after")
    def _can_be_swept(self) -> Self:
        if min(self.slots) > max(self.adapters):
            raise ValueError("every slot count is over every adapter count, so no cell is valid")
        if max(self.rates_per_s) * max(self.adapters) * self.duration_s > MAX_REQUESTS:
            raise ValueError(
                f"a run would have over {MAX_REQUESTS:,} requests; "
                "lower rates_per_s, adapters or duration_s"
            )
        return self

    @property
    def criterion(self) -> Criterion:
        return self.slo or ServedShare(self.served_share)

    @property
    def shard_count(self) -> int:
        """A shard holds whole rate triples, and at least one."""
        return min(self.shards, math.comb(len(self.rates_per_s), RATES_PER_SCENARIO))


class FigureSettings(Frozen):
    rates_per_s: tuple[Rate, ...] = Field(min_length=1)
    ranks: tuple[Rank, ...] = Field(min_length=1)
    slots: Count
    adapters: Count
    as_given: tuple[Scalable, ...] = ()


Section = TypeVar("Section", SweepSettings, FigureSettings)


def scaled(section: Section, profile: Profile) -> Section:
    """Jobs do this, since it takes the profile."""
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
