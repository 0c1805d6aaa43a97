"""The schema of `config.yaml`, which is checked before any job starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import (
    DirectoryPath,
    Field,
    FilePath,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from loratwin.core.errors import InputError
from loratwin.core.estimate.gpus import find_gpu
from loratwin.core.estimate.server import OPTION_NAMES, Options
from loratwin.core.profile import Testbed, load_profile, shipped_names
from loratwin.core.profile.versions import warn_once_if_unchecked
from loratwin.core.storage.files import Frozen, first_problem, read_document
from loratwin.measure.live import ProfilingSettings
from loratwin.measure.live.models import model_shape
from loratwin.paper.pipeline.profiling import AUTO, with_model
from loratwin.paper.pipeline.project import own_or_shipped
from loratwin.paper.pipeline.settings import SCALABLE, FigureSettings, SweepSettings, distinct
from loratwin.paper.pipeline.trace import TraceSettings

DOWNLOAD = "download"
TESTBED_NAME = r"[a-z0-9][a-z0-9._-]*"
# The run's own folders, which lie beside the testbeds'.
_RESERVED_NAMES = "estimates expected logs notebooks published quick snapshot studies"
_MOST_SHARDS = 10_000


class LearnSettings(Frozen):
    folds: int = Field(ge=2, le=20)
    seeds: int = Field(default=3, ge=2, le=100)


class StudySettings(Frozen):
    in_default_run: bool
    testbed: str | None = None  # of the planning studies and the user's own
    seeds: int = Field(ge=2, le=1000)
    duration_s: float = Field(ge=60, le=36_000)
    scenarios: int = Field(ge=8, le=1200)


class GeneralSettings(Frozen):
    """The sweep that the target `general` learns from."""

    scenarios: int = Field(ge=40, le=1_000_000)
    scenarios_per_shard: int = Field(ge=1)

    @model_validator(mode="after")
    def _has_few_enough_shards(self) -> Self:
        if self.scenarios > _MOST_SHARDS * self.scenarios_per_shard:
            raise ValueError(f"that makes over {_MOST_SHARDS:,} jobs; raise scenarios_per_shard")
        return self

    @property
    def shards(self) -> list[range]:
        """Each one's scenarios. They run in order, so a wider sweep keeps the finished shards."""
        numbers, size = range(self.scenarios), self.scenarios_per_shard
        return [numbers[first : first + size] for first in numbers[::size]]


class DownloadSettings(Frozen):
    """None stands for the authors' repository, and for the pinned commit."""

    url: str | None = None
    commit: str | None = None


class EstimatesSettings(Frozen):
    """The inputs of the targets `fit_estimates` and `table_estimates`."""

    runs: DirectoryPath | None = None
    wheel: FilePath | None = None  # None is the pinned one, downloaded


class TestbedSettings(Frozen):
    """One testbed, with everything that the top level of the config gives it by default."""

    __test__ = False  # not a pytest class

    name: str = Field(pattern=f"^{TESTBED_NAME}$")
    profile: Path | None = None
    measurements: Path | None = None
    # The arguments of `estimate_profile`, which the config gives beside the name.
    estimate: dict[str, Any] | None = None
    trace: TraceSettings | None = None
    is_profiled: bool = False  # measured in this run; `Config` sets it
    sweep: SweepSettings
    figures: FigureSettings

    @model_validator(mode="before")
    @classmethod
    def _gather_estimate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = dict(fields)
        if "base_model" in fields and "model" not in fields:
            fields["model"] = fields.pop("base_model")
        names = {key: fields.pop(key) for key in ("gpu_type", "model") if key in fields}
        given = {key: fields.pop(key) for key in OPTION_NAMES if key in fields}
        if not (names or given or "estimate" in fields):
            return fields
        if not all(isinstance(names.get(key), str) for key in ("gpu_type", "model")):
            raise ValueError("to estimate a profile, give gpu_type and model")
        if isinstance(given.get("vllm_version"), float):
            raise ValueError('vllm_version: give all three numbers, such as "0.30.0"')
        find_gpu(names["gpu_type"])
        options = TypeAdapter(Options).validate_python(given)
        return fields | {"estimate": names | {key: getattr(options, key) for key in given}}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.name in _RESERVED_NAMES.split():
            raise ValueError(f"the name {self.name!r} is taken by a folder of the results")
        for path in self.trace.files if self.trace else ():
            if not path.exists():
                raise ValueError(f"trace: {path} does not exist")
        sources = [source for source in (self.profile, self.measurements, self.estimate) if source]
        if self.is_profiled and (sources or self.name in shipped_names()):
            raise ValueError(f"{self.name!r} is also profiling.name; rename one of them")
        if len(sources) > 1:
            raise ValueError("give a profile or measurements, not both, or else a gpu_type")
        if self.profile:
            load_profile(self.profile.absolute())
        elif self.measurements:
            if not (path := own_or_shipped(self.measurements) / "testbed.json").is_file():
                raise ValueError(f"{self.measurements} is no folder of measurements")
            warn_once_if_unchecked(read_document(path, Testbed, "testbed").engine.vllm_version)
        elif self.is_shipped and self.name not in shipped_names():
            raise ValueError(
                f"{self.name!r} is no shipped profile ({', '.join(shipped_names())}); "
                "give it a profile or measurements, or a gpu_type and a model"
            )
        return self

    @property
    def is_shipped(self) -> bool:
        return not (self.profile or self.measurements or self.estimate or self.is_profiled)


class Config(Frozen):
    results: Path
    published: str | None
    download: DownloadSettings
    seed: int = Field(ge=0, lt=2**32)
    sweep: SweepSettings
    figures: FigureSettings
    learn: LearnSettings
    studies: StudySettings
    general: GeneralSettings
    require_reproduced: bool
    estimates: EstimatesSettings
    measure: bool  # "auto" has been decided
    profiling: ProfilingSettings
    testbeds: tuple[TestbedSettings, ...]

    @model_validator(mode="before")
    @classmethod
    def _hand_defaults_to_testbeds(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(fields.get("testbeds"), list):
            raise ValueError("testbeds: give a list, such as [name]")
        entries = [_completed(entry, fields) for entry in fields["testbeds"]]
        if isinstance(fields.get("profiling"), Mapping):
            # The measured testbed may be listed, to give it settings of its own.
            name = fields["profiling"].get("name", ProfilingSettings().name)
            if all(entry.get("name") != name for entry in entries):
                entries.append(_completed(name, fields))
            entries = [entry | {"is_profiled": entry.get("name") == name} for entry in entries]
        return {**fields, "testbeds": entries}

    @field_validator("measure", mode="before")
    @classmethod
    def _is_on_or_off(cls, measure: object, info: ValidationInfo) -> bool:
        choices = {AUTO: _gpu_gib(info) is not None, "true": True, "false": False}
        if str(measure).lower() not in choices:
            raise ValueError("give auto, true or false")
        return choices[str(measure).lower()]

    @field_validator("profiling")
    @classmethod
    def _has_model(cls, settings: ProfilingSettings, info: ValidationInfo) -> ProfilingSettings:
        if info.data.get("measure") and "results" in info.data:
            settings = with_model(settings, info.data["results"], _gpu_gib(info))
            model_shape(settings.model)
        return settings

    @field_validator("testbeds")
    @classmethod
    def _in_this_run(cls, testbeds: tuple, info: ValidationInfo) -> tuple[TestbedSettings, ...]:
        distinct(tuple(testbed.name for testbed in testbeds))
        studied = getattr(info.data.get("studies"), "testbed", None)
        kept = tuple(each for each in testbeds if info.data.get("measure") or not each.is_profiled)
        if not kept:
            raise ValueError("list at least one, or set measure=true")
        if studied and studied not in (each.name for each in kept):
            raise ValueError(f"studies.testbed is {studied!r}, so list a testbed of that name")
        return kept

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
            # What a testbed says for itself needs no scaling.
            given = [key for key in SCALABLE if key in own]
            listed = shared.get("as_given", [])
            as_given = [*listed, *given] if isinstance(listed, list) else listed
            entry[section] = {**shared, "as_given": as_given, **own}
    return entry


def _gpu_gib(info: ValidationInfo) -> float | None:
    return (info.context or {}).get("gpu_gib")


def checked_config(fields: Mapping[str, Any], gpu_gib: float | None = None) -> Config:
    """`gpu_gib` is the memory of the GPU in sight, if any, which decides the `auto` values."""
    try:
        return Config.model_validate(dict(fields), context={"gpu_gib": gpu_gib})
    except ValidationError as error:
        raise InputError(
            f"Bad config: {first_problem(error)}. docs/pipeline.md describes every key."
        ) from None
