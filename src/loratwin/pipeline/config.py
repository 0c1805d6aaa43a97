"""The schema of `config.yaml`, which is checked before any job starts."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from loratwin.errors import InputError
from loratwin.files import Frozen, first_problem
from loratwin.profile import load_profile, shipped_names
from loratwin.workload.requests import MAX_ADAPTERS, MAX_DURATION_S, MAX_RANK, MAX_REQUESTS
from loratwin.workload.synthetic import MAX_RATE_PER_S

DOWNLOAD = "download"
TESTBED_NAME = r"[a-z0-9][a-z0-9._-]*"
RATES_PER_SCENARIO = 3
# The run's own folders, which lie beside the testbeds'.
_RESERVED_NAMES = ("expected", "logs", "notebooks", "published", "quick", "snapshot")


def _distinct(values: tuple) -> tuple:
    if len(set(values)) < len(values):
        raise ValueError("lists a value twice")
    return values


Rate = Annotated[float, Field(gt=0, le=MAX_RATE_PER_S)]
Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]
Count = Annotated[int, Field(ge=1, le=MAX_ADAPTERS)]
Counts = Annotated[tuple[Count, ...], Field(min_length=1), AfterValidator(_distinct)]


class SweepSettings(Frozen):
    rates_per_s: Annotated[
        tuple[Rate, ...],
        Field(min_length=RATES_PER_SCENARIO, max_length=40),
        AfterValidator(_distinct),
    ]
    ranks: Annotated[tuple[Rank, ...], Field(min_length=1, max_length=8), AfterValidator(_distinct)]
    adapters: Counts
    slots: Counts
    served_share: float = Field(gt=0, le=1)
    duration_s: float = Field(ge=1, le=MAX_DURATION_S)
    shards: int = Field(ge=1, le=1000)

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
    def shard_count(self) -> int:
        """A shard holds whole rate triples, and at least one."""
        return min(self.shards, math.comb(len(self.rates_per_s), RATES_PER_SCENARIO))


class FigureSettings(Frozen):
    rates_per_s: tuple[Rate, ...] = Field(min_length=1)
    ranks: tuple[Rank, ...] = Field(min_length=1)
    slots: Count
    adapters: Count


class LearnSettings(Frozen):
    folds: int = Field(ge=2, le=20)


class DownloadSettings(Frozen):
    """None stands for the authors' repository, and for the pinned commit."""

    url: str | None = None
    commit: str | None = None


class TestbedSettings(Frozen):
    """One testbed, with everything that the top level of the config gives it by default."""

    __test__ = False  # not a pytest class

    name: str = Field(pattern=f"^{TESTBED_NAME}$")
    profile: Path | None = None
    measurements: Path | None = None
    sweep: SweepSettings
    figures: FigureSettings

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.name in _RESERVED_NAMES:
            raise ValueError(f"the name {self.name!r} is taken by a folder of the results")
        if self.profile and self.measurements:
            raise ValueError("give a profile or measurements, not both")
        if self.profile:
            load_profile(self.profile.absolute())
        elif self.measurements and not (self.measurements / "testbed.json").is_file():
            raise ValueError(f"{self.measurements} is no folder of measurements")
        elif self.is_shipped and self.name not in shipped_names():
            raise ValueError(
                f"{self.name!r} is no shipped profile ({', '.join(shipped_names())}); "
                "give it a profile or measurements"
            )
        return self

    @property
    def is_shipped(self) -> bool:
        return not (self.profile or self.measurements)


class Config(Frozen):
    results: Path
    published: str | None
    download: DownloadSettings
    seed: int = Field(ge=0, lt=2**32)
    sweep: SweepSettings
    figures: FigureSettings
    learn: LearnSettings
    testbeds: tuple[TestbedSettings, ...] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _hand_defaults_to_testbeds(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(fields.get("testbeds"), list):
            raise ValueError("testbeds: give a list, such as [name]")
        return {**fields, "testbeds": [_completed(entry, fields) for entry in fields["testbeds"]]}

    @field_validator("testbeds")
    @classmethod
    def _names_differ(cls, testbeds: tuple[TestbedSettings, ...]) -> tuple[TestbedSettings, ...]:
        _distinct(tuple(testbed.name for testbed in testbeds))
        return testbeds

    @field_validator("results")
    @classmethod
    def _is_own_folder(cls, results: Path) -> Path:
        if results.resolve() in (Path.cwd(), Path("results/expected").resolve()):
            raise ValueError("give a folder that holds nothing but results")
        if results.is_file() or set("{}") & set(str(results)):
            raise ValueError(f"{results} cannot be used as a folder")
        return results.expanduser()

    @field_validator("published")
    @classmethod
    def _exists(cls, published: str | None) -> str | None:
        if published is None or published == DOWNLOAD:
            return published
        path = Path(published).expanduser()
        if not (published and path.exists()):
            raise ValueError(
                f"{published!r} does not exist; give the archive, a checkout, or '{DOWNLOAD}'"
            )
        return str(path.resolve())

    def testbed(self, name: str) -> TestbedSettings:
        return next(testbed for testbed in self.testbeds if testbed.name == name)


def _completed(entry: Any, fields: dict[str, Any]) -> dict[str, Any]:
    entry = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    for section in ("sweep", "figures"):
        shared, own = fields.get(section), entry.get(section, {})
        if isinstance(shared, Mapping) and isinstance(own, Mapping):
            entry[section] = {**shared, **own}
    return entry


def checked_config(fields: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(dict(fields))
    except ValidationError as error:
        raise InputError(
            f"Bad config: {first_problem(error)}. docs/pipeline.md describes every key."
        ) from None
