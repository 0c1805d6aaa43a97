"""The GPUs to estimate for: those in `gpus.csv`, and any that a file describes."""

import csv
import difflib
import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, ValidationError

from loratwin.core.errors import InputError, require_between
from loratwin.core.storage.files import Frozen, first_problem, read_bytes

_MAX_FILE_BYTES = 2**20
# A described GPU must give these. It takes the rest from the GPU that it is `like`.
_OWN_KEYS = ("like", "memory_gib", "bandwidth_gb_s", "tflops")


class Gpu(Frozen):
    """The maker's figures. `tflops` is the dense peak in 16 bits, with sums in 32."""

    name: str = Field(pattern=r"^[\w][\w .+-]{0,79}$")
    label: str = Field(max_length=200)
    memory_gib: float = Field(ge=0.1, le=10_000)  # as vLLM logs it
    bandwidth_gb_s: float = Field(ge=10, le=1e6)
    tflops: float = Field(ge=1, le=1e5)
    multiprocessors: int = Field(ge=1, le=10_000)
    clock_ghz: float = Field(ge=0.1, le=100)  # boosted
    capability: float = Field(ge=7, le=100)
    nvlink_gb_s: float = Field(ge=0, le=1e5)  # each way; 0 is none
    pcie_gb_s: float = Field(ge=1, le=1e4)
    # The GPU whose efficiencies it takes, if it has no kernel tables of its own.
    like: str = ""
    # Assumed, for a card with less or more power for each FLOP: the share of that efficiency.
    clock_share: float = Field(default=1, ge=0.01, le=2)

    @property
    def lineage(self) -> tuple["Gpu", ...]:
        """Itself, the GPU that it is like, and so on to one with kernel tables."""
        return (self, *known_gpus()[self.like].lineage) if self.like else (self,)


@cache
def known_gpus() -> dict[str, Gpu]:
    with Path(__file__).with_name("gpus.csv").open(encoding="utf-8", newline="") as table:
        return {row["name"]: Gpu.model_validate(row) for row in csv.DictReader(table)}


def find_gpu(name_or_path: str | Path) -> Gpu:
    name, known = re.sub(r"[\s_]+", "-", str(name_or_path).strip().lower()), known_gpus()
    if name in known:
        return known[name]
    path = Path(name_or_path).expanduser()
    if path.suffix.lower() in (".yaml", ".yml", ".json") or path.is_file():
        return _read_gpu(path)
    near = [each for each in known if name and name in each] or difflib.get_close_matches(
        name, known
    )
    hint = f" Did you mean {' or '.join(near[:4])}?" if near else ""
    raise InputError(
        f"Unknown GPU type {str(name_or_path)!r}.{hint} `loratwin gpus` lists the known ones, and "
        "says how to describe another."
    )


def gpu_with_memory(memory_gib: float, gpu: Gpu | None = None) -> Gpu:
    """Known by its memory alone, a large GPU is taken for an H100, and any other for an L40S."""
    require_between("--gpu-memory in GiB", memory_gib, 0.1, 10_000)
    gpu = gpu or known_gpus()["h100-sxm" if memory_gib >= 60 else "l40s"]
    return gpu.model_copy(update={"memory_gib": memory_gib})


def _read_gpu(path: Path) -> Gpu:
    content, is_json = read_bytes(path, _MAX_FILE_BYTES), path.suffix.lower() == ".json"
    load: Callable[[bytes], Any] = json.loads if is_json else yaml.safe_load
    try:
        fields = load(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"Cannot read {path} ({reason}). Mend it, and save it as UTF-8."
        ) from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} holds no keys. Give a GPU's {', '.join(_OWN_KEYS)}.")
    fields = {str(key).strip().lower(): value for key, value in fields.items()}
    if missing := [key for key in _OWN_KEYS if key not in fields]:
        raise InputError(f"{path} has no {missing[0]}. Give a GPU's {', '.join(_OWN_KEYS)}.")
    if truths := [key for key, value in fields.items() if isinstance(value, bool)]:
        raise InputError(f"{path}: {truths[0]} is yes or no. Give a number, or quote a name.")
    like = str(fields["like"]).strip().lower()
    if like not in known_gpus():
        raise InputError(f"{path}: like is {like[:80]!r}. Give a GPU that `loratwin gpus` lists.")
    stem = re.sub(r"[^\w.+-]+", "-", path.stem).strip("-.+")[:80] or "gpu"
    name = str(fields.pop("name", stem))
    inherited = known_gpus()[like].model_dump() | {"name": name, "label": name, "clock_share": 1}
    try:
        return Gpu.model_validate(inherited | fields | {"like": like})
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}. Mend that key of the GPU.") from error
