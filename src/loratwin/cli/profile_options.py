"""The options that choose a profile: a stored one, or a GPU type and a model to estimate it for."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loratwin.cli.options import with_parameters
from loratwin.core.errors import InputError

if TYPE_CHECKING:
    from loratwin.core.estimate.serve_line import ServeLine
    from loratwin.core.profile import Profile

_MODEL_HELP = "A built-in name, a config.json or its folder, or a Hub id."
_VLLMS = "[default: vLLM's]"


def _option(kind: Any, *flags: str, **more: Any) -> Any:
    return Annotated[kind | None, typer.Option(*flags, show_default=False, **more)]


_PROFILE = _option(
    str, "--profile", metavar="NAME_OR_FILE", help="A file, or a profile named below."
)
_GPU_TYPE = _option(
    str,
    "--gpu-type",
    metavar="NAME_OR_FILE",
    help="Estimate a profile for it: see `loratwin gpus`.",
)
_PRICED_GPU_TYPES = _option(
    list[str],
    "--gpu-type",
    metavar="NAME[=PRICE]",
    help="Estimate a profile for it: see `loratwin gpus`. To find the cheapest, give several, each "
    "with the price of a GPU-hour.",
)
# By the names that `estimate_profile` takes.
_SETTINGS = {
    "tensor_parallel": _option(
        int, "--tensor-parallel", "--tensor-parallel-size", help="GPUs in one server.  [default: 1]"
    ),
    "quantization": _option(
        str, metavar="TYPE", help="fp8, fp4, mxfp4, w8a8, w8a16 or w4a16.  [default: the model's]"
    ),
    "kv_dtype": _option(
        str, "--kv-dtype", "--kv-cache-dtype", metavar="auto|fp8", help="Of the KV cache."
    ),
    "dtype": _option(
        str, "--dtype", metavar="auto|bfloat16|float16|float32", help="Of the weights."
    ),
    "vllm_version": _option(str, metavar="0.36.0", help="Whose defaults and costs apply."),
    "max_model_len": _option(int, help="The longest request.  [default: the model's]"),
    "max_num_seqs": _option(int, help=_VLLMS),
    "max_num_batched_tokens": _option(int, help=_VLLMS),
    "gpu_memory_utilization": _option(float, help=_VLLMS),
    "async_scheduling": _option(bool, "--async-scheduling/--no-async-scheduling", help=_VLLMS),
    "enforce_eager": _option(bool, "--enforce-eager", help="Run without CUDA graphs."),
    "lora_target_modules": _option(
        list[str], metavar="LIST", help="Such as qkv_proj,o_proj.  [default: all]"
    ),
    "fully_sharded_loras": _option(
        bool, "--fully-sharded-loras", help="Split both LoRA matrices over the GPUs."
    ),
    "specialize_active_lora": _option(
        bool, "--specialize-active-lora", help="Launch LoRA's kernels for active adapters only."
    ),
    "state_dtype": _option(
        str, "--state-dtype", "--mamba-ssm-cache-dtype", metavar="TYPE", help="Of a hybrid's state."
    ),
    "language_model_only": _option(
        bool, "--language-model-only", help="Leave out the vision and audio encoders."
    ),
    "draft_model": _option(
        str, metavar="ngram|mtp|MODEL", help="What drafts, in speculative decoding."
    ),
    "draft_tokens": _option(int, help="How many tokens it drafts in a step."),
    "tokens_per_step": _option(float, help="The mean that a request then gains in a step."),
}


@dataclass(frozen=True)
class ProfileChoice:
    profile: str | None
    gpu_type: str | None
    model: str | None
    settings: dict[str, Any]  # those that were given
    model_flag: str = "--model"
    prices: dict[str, float] = field(default_factory=dict)  # in place of `gpu_type`

    @property
    def is_empty(self) -> bool:
        return not (self.profile or self.gpu_type or self.model or self.settings)

    @property
    def is_of_a_server(self) -> bool:
        """Whether it replaces a plan's own profile."""
        return bool(self.profile or self.gpu_type or self.prices)

    def model_to_estimate(self) -> str:
        if self.profile:
            raise InputError("Give --profile or --gpu-type, not both.")
        if not self.model:
            raise InputError(f"Give --gpu-type with {self.model_flag}, or give --profile.")
        return self.model

    def require_gpu_type(self) -> None:
        if not self.gpu_type:
            raise InputError(f"Give the server's --gpu-type and {self.model_flag}.")

    def for_other_model(self, own: "Profile | None") -> "ProfileChoice":
        """Another model is estimated on the GPU for which a plan's own profile was."""
        from loratwin.core.estimate.served import check_same_model

        if self.is_of_a_server or not (self.model and own and own.estimate):
            return self
        try:
            check_same_model(own, self.model)
        except InputError:
            return replace(self, gpu_type=own.estimate.gpu_type)
        return self

    def load_served(
        self, serve: str | None, default: "Profile | None" = None, has_tiers: bool = False
    ) -> tuple["Profile", list[str], "ServeLine | None"]:
        """As `load`, with the settings of a `vllm serve` line. Flags win over the line."""
        from loratwin.core.estimate.serve_line import parse_serve_line
        from loratwin.core.estimate.served import OF_ANY_PROFILE, with_line, with_settings

        version = self.settings.get("vllm_version")
        line = None if serve is None else parse_serve_line(serve, version)
        if line and line.scheduling_policy == "priority" and not has_tiers:
            raise InputError(
                "--serve has --scheduling-policy priority, which only check models. Remove it, if "
                "all these requests had one priority."
            )
        settings = (line.settings if line else {}) | self.settings
        choice = replace(
            self, model=self.model or (line.model if line else None), settings=settings
        )
        if self.gpu_type:
            profile, warnings = choice.load(default)
        else:
            length = {name: settings[name] for name in settings if name in OF_ANY_PROFILE}
            profile, warnings = replace(choice, settings=length).load(default)
            profile = with_settings(profile, settings, is_line=bool(line))
        return with_line(profile, line) if line else profile, warnings, line

    def load(self, default: "Profile | None" = None) -> tuple["Profile", list[str]]:
        """The profile, and any warnings about the choice.

        `default` stands in for --profile, and gives --gpu-type the model and settings left out.
        """
        from loratwin.core.estimate import estimate_profile
        from loratwin.core.estimate.budget import require_room_for_weights
        from loratwin.core.estimate.serve_line import stated_settings
        from loratwin.core.estimate.served import OF_ANY_PROFILE, as_served, check_same_model
        from loratwin.core.profile import load_profile
        from loratwin.core.profile.engine import caches_prefixes
        from loratwin.core.profile.versions import warn_once_if_unchecked

        if self.gpu_type:
            choice = replace(self, model=self.model or (default.model.name if default else None))
            settings = (stated_settings(default.server_args) if default else {}) | self.settings
            if default and default.estimate:
                settings.setdefault("vllm_version", default.engine.vllm_version)
            if default and default.speculation and "draft_model" not in self.settings:
                settings.setdefault("tokens_per_step", default.speculation.tokens_per_step)
            estimated = estimate_profile(self.gpu_type, choice.model_to_estimate(), **settings)
            if default and not caches_prefixes(default.server_args):
                estimated = estimated.with_prefix_caching(False)
            require_room_for_weights(estimated)
            warn_once_if_unchecked(estimated.engine.vllm_version)
            return estimated, []
        stored = load_profile(self.profile) if self.profile else default
        if stored is None:
            raise InputError(f"Give --gpu-type with {self.model_flag}, or give --profile.")
        if others := [name for name in self.settings if name not in OF_ANY_PROFILE]:
            raise InputError(
                f"--{others[0].replace('_', '-')} cannot change a stored profile. Give --profile "
                f"alone, or --gpu-type with {self.model_flag} and its settings."
            )
        served = as_served(stored, self.model, self.settings.get("max_model_len"))
        served = served.with_tokens_per_step(self.settings.get("tokens_per_step"))
        return served, check_same_model(stored, self.model) if self.model else []

    def input_files(self) -> list[Path]:
        """What an output must not replace."""
        from loratwin.core.profile.schema import profile_path

        names = (self.gpu_type, self.model, self.settings.get("draft_model"), *self.prices)
        paths = [Path(name).expanduser() for name in names if name]
        paths += [path / "config.json" for path in paths]
        files = [path for path in paths if path.is_file()]
        return files + ([profile_path(self.profile)] if self.profile else [])


def chooses_profile(
    *model_flags: str,
    may_be_stored: bool = True,
    may_be_priced: bool = False,
    model_help: str = _MODEL_HELP,
) -> Callable[[Any], Any]:
    """Give a command these options in place of its parameter `choice`, a `ProfileChoice`."""
    options = {
        **({"profile": _PROFILE} if may_be_stored else {}),
        "gpu_type": _PRICED_GPU_TYPES if may_be_priced else _GPU_TYPE,
        "base_model": _option(str, *model_flags, metavar="MODEL", help=model_help),
        **_SETTINGS,
    }

    def decorate(command: Any) -> Any:
        @wraps(command)
        def with_choice(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in options}
            settings = {name: given[name] for name in _SETTINGS if given[name] not in (None, [])}
            gpu_type, prices = given["gpu_type"], dict[str, float]()
            if may_be_priced:
                gpu_type, prices = _type_or_prices(gpu_type or [])
            names = (given.get("profile"), gpu_type, given["base_model"])
            command(choice=ProfileChoice(*names, settings, model_flags[0], prices), **arguments)

        kind = inspect.Parameter.KEYWORD_ONLY
        own = list(inspect.signature(command).parameters.values())
        added = [inspect.Parameter(n, kind, default=None, annotation=a) for n, a in options.items()]
        first = len(added) - len(_SETTINGS)
        return with_parameters(with_choice, [*added[:first], *own[1:], *added[first:]])

    return decorate


def shipped_profiles_text() -> str:
    """For --help, which must not wait for NumPy."""
    names = sorted(
        path.stem for path in Path(__file__).parents[1].glob("core/profile/shipped/*.json")
    )
    return "\b\nThe profiles that ship:\n" + "\n".join(f"  {name}" for name in names)


def _type_or_prices(words: list[str]) -> tuple[str | None, dict[str, float]]:
    if len(words) == 1 and ("=" not in words[0] or Path(words[0]).is_file()):
        return words[0], {}
    prices: dict[str, float] = {}
    for word in words:
        name, _, price = word.rpartition("=")
        if not (name and re.fullmatch(r"\$?(\d+\.?\d*|\.\d+)", price.strip())):
            raise InputError(
                f"--gpu-type is {word!r}. Give each type the price of a GPU-hour, as in l40s=0.9."
            )
        if name.strip().lower() in map(str.lower, prices):
            raise InputError(f"--gpu-type has {name!r} twice. Give it one price.")
        prices[name.strip()] = float(price.strip().lstrip("$"))
    return None, prices
