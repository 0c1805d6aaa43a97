"""The profile file, and the profiles that ship with loratwin."""

from pathlib import Path

from pydantic import Field

from loratwin.errors import InputError
from loratwin.files import Frozen, read_document, write_document
from loratwin.profile.costs import LoadCosts, StepCosts
from loratwin.profile.engine import EngineSettings
from loratwin.profile.memory import MemoryModel, ModelShape, slot_rank
from loratwin.profile.versions import warn_once_if_unchecked
from loratwin.workload import Lengths, ShareGptShape

SHIPPED_FOLDER = Path(__file__).parent / "shipped"


class Testbed(Frozen):
    """What was measured, and by whom."""

    __test__ = False  # not a pytest class

    format_version: int = Field(default=1, ge=1)
    name: str
    origin: str
    device: str
    device_memory_gib: float = Field(gt=0)
    model: ModelShape
    engine: EngineSettings
    # The arguments of `vllm serve` that all starts shared.
    server_args: tuple[str, ...] = ()
    # What the client sent, where that is known. Otherwise calibration estimates it.
    request_lengths: ShareGptShape | None = None


class CalibratedRange(Frozen):
    """The largest values among the runs that the costs were fitted on."""

    max_adapters: int
    max_slots: int
    max_rank: int
    max_rate_per_s: float


class Profile(Testbed):
    """A testbed with its fitted memory model and costs."""

    memory: MemoryModel
    step: StepCosts
    load: LoadCosts
    request_lengths: ShareGptShape
    calibrated: CalibratedRange
    held_out_errors: dict[str, float] = Field(default_factory=dict)

    @property
    def lengths(self) -> Lengths:
        """The request lengths that the testbed was measured with."""
        return Lengths.sharegpt(self.request_lengths)

    def kv_tokens(self, slots: int, max_rank: int) -> int:
        return self.memory.kv_tokens(slots, slot_rank(max_rank), self.engine.block_tokens)

    def starts(self, slots: int, max_rank: int, max_model_len: int | None = None) -> bool:
        """vLLM refuses to start unless the KV cache holds one sequence of `max_model_len`."""
        return self.kv_tokens(slots, max_rank) >= (max_model_len or self.engine.max_model_len)

    def with_changes(self, **sections: dict[str, object]) -> "Profile":
        """A copy with some keys replaced, as in `with_changes(step={"base_ms": 5})`."""
        changed = {
            name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()
        }
        return self.model_copy(update=changed)

    def save(self, path: str | Path) -> None:
        write_document(path, self)


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED_FOLDER.glob("*.json"))


def load_profile(name_or_path: str | Path) -> Profile:
    """A shipped profile by its name, or a profile file."""
    name = str(name_or_path)
    if name.lower() in shipped_names():
        name = str(SHIPPED_FOLDER / f"{name.lower()}.json")
    elif not Path(name).exists():
        raise InputError(
            f"Unknown profile {name!r}. Give a profile file, or one of: "
            f"{', '.join(shipped_names())}."
        )
    profile = read_document(name, Profile, "profile")
    warn_once_if_unchecked(profile.engine.vllm_version)
    return profile
