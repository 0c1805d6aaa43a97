"""A testbed's own request trace."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import model_validator

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.storage.files import Frozen

_SAMPLE_REQUESTS = 2500


class TraceSettings(Frozen):
    """Arguments of `read_traffic`. A bare text is the path."""

    path: Path
    adapters: Path | None = None
    columns: dict[str, str] | None = None
    time_unit: str | None = None
    time_format: str | None = None
    spread: int | None = None
    zipf: float = 1.0
    rank: int | None = None
    ignore: tuple[str, ...] = ()
    skip_unusable: bool = False

    @model_validator(mode="before")
    @classmethod
    def _text_is_the_path(cls, fields: Any) -> Any:
        return {"path": fields} if isinstance(fields, str | Path) else fields

    @property
    def files(self) -> list[Path]:
        return list(filter(None, (self.path, self.adapters)))

    def read(self, profile: Profile) -> Any:
        from loratwin.core.traces import read_traffic  # or every Snakemake process would load it

        return read_traffic(profile=profile, **dict(self))


def with_lengths_of(trace: TraceSettings, profile: Profile) -> Profile:
    """An even sample of the trace's requests, by their length."""
    pairs = np.column_stack(trace.read(profile).requests[2:4])
    pairs = pairs[np.argsort(pairs.sum(axis=1), kind="stable")]
    if (longest := pairs[-1].sum()) > profile.engine.max_model_len:
        raise InputError(
            f"{trace.path} has a request of {longest:,} tokens, and the max_model_len of "
            f"{profile.name} is {profile.engine.max_model_len:,}. Raise that, or cut the trace."
        )
    count = min(len(pairs), _SAMPLE_REQUESTS)
    sample = pairs[((np.arange(count) + 0.5) * len(pairs) / count).astype(int)]
    return profile.model_copy(update={"trace_lengths": tuple(map(tuple, sample.tolist()))})
