"""What the user chooses about profiling."""

import math
from typing import Annotated, Literal

from pydantic import Field, field_validator

from loratwin.core.profile.engine import flags_of, gpu_count
from loratwin.core.storage.files import Frozen

# The plan varies these, or the measurements depend on them.
_OWN_FLAGS = {
    *("--host", "--port", "--uds", "--api-key", "--config", "--model", "--served-model-name"),
    *("--enable-lora", "--no-enable-lora", "--lora-modules", "--scheduler-cls"),
    *("--max-loras", "--max-cpu-loras", "--max-lora-rank", "--data-parallel-size", "-dp"),
}


class ProfilingSettings(Frozen):
    name: str = Field(default="measured", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)
    # A built-in shape, a config.json, or a folder that holds one.
    model: str = "qwen2.5-7b"
    device: Literal["gpu", "cpu"] = "gpu"
    # The user's own `vllm` executable. Without it, the pinned environment is built and used.
    vllm: str | None = None
    server_args: tuple[str, ...] = ()
    dummy_weights: bool = True
    ranks: tuple[Annotated[int, Field(ge=1, le=512)], ...] = Field(
        default=(8, 16, 32), min_length=1, max_length=8
    )
    effort: Literal["standard", "quick", "thorough"] = "standard"
    start_timeout_s: float = Field(default=1800, gt=0)
    request_timeout_s: float = Field(default=600, gt=0)

    @field_validator("ranks")
    @classmethod
    def _in_order(cls, ranks: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(ranks)))

    @field_validator("server_args", mode="before")
    @classmethod
    def _numbers_are_words(cls, words: object) -> object:
        """YAML reads the 2 of `[-tp, 2]` as a number."""
        if not isinstance(words, list | tuple):
            return words
        return [str(word) if isinstance(word, int | float) else word for word in words]

    @field_validator("server_args")
    @classmethod
    def _leave_own_flags(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        for flag in flags_of(words):
            # vLLM accepts abbreviations.
            if flag in _OWN_FLAGS or (
                len(flag) > 3 and any(own.startswith(flag) for own in _OWN_FLAGS)
            ):
                raise ValueError(f"profiling sets {flag} itself, so leave it out")
            if (flag.startswith("--spec") and not flag.startswith("--speci")) or flag == "-sc":
                raise ValueError(
                    "made-up weights accept no drafts, so profile a server that speculates by --url"
                )
        gpu_count(words)
        return words

    @property
    def flags(self) -> dict[str, str]:
        """Each flag among the server's arguments, with the word that follows it."""
        return flags_of(self.server_args)

    @property
    def memory_utilisation(self) -> float | None:
        return self._amount("--gpu-memory-utilization")

    @property
    def sets_max_model_len(self) -> bool:
        return any(
            name.startswith("--max-m") and "--max-model-len".startswith(name) for name in self.flags
        )

    @property
    def offloaded_gib(self) -> float:
        """The weights that each worker keeps in host memory."""
        return self._amount("--cpu-offload-gb") or 0

    def _amount(self, flag: str) -> float | None:
        """vLLM accepts abbreviations, and itself refuses a value that is no amount."""
        given = [
            word for name, word in self.flags.items() if len(name) > 4 and flag.startswith(name)
        ]
        try:
            amount = float(given[-1])
        except (IndexError, ValueError):
            return None
        return amount if 0 <= amount < math.inf else None

    @property
    def gpus(self) -> int:
        """How many GPUs one server takes."""
        return gpu_count(self.server_args) if self.device == "gpu" else 0
