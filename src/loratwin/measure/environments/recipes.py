"""Which environments there are, and how each is built from its pinned packages."""

import importlib.util
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loratwin.core.errors import InputError
from loratwin.core.progress import note
from loratwin.measure.environments.cache import cached_folder, is_cached
from loratwin.measure.environments.commands import pip, python_path, run, scheduler_python
from loratwin.measure.environments.cpu_server import adapt_to_cpu, cpu_server_unavailable

PROFILING_VERSION = "0.32.0"

_PINS_IN_WHEEL = Path(__file__).parent / "pins"
_PINS_IN_CHECKOUT = Path(__file__).parents[4] / "envs" / "vllm"
_REVISION = 1  # raise it when the same pins would give another environment
_TORCH_AND_CUDA = ("torch==", "triton==", "nvidia-", "cuda-")


@dataclass(frozen=True)
class Recipe:
    name: str
    vllm_version: str
    kind: Literal["gpu server", "cpu server", "scheduler"]

    @property
    def size_gib(self) -> float:
        """Once installed. The others are larger too if pip offers them no CPU build of torch."""
        return 9 if self.kind == "gpu server" else 2

    @property
    def pins(self) -> Path:
        folder = _PINS_IN_WHEEL if _PINS_IN_WHEEL.is_dir() else _PINS_IN_CHECKOUT
        return folder / f"{self.name}.txt"


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("server-gpu", PROFILING_VERSION, "gpu server"),
        Recipe("server-cpu", PROFILING_VERSION, "cpu server"),
        Recipe("scheduler-0.8.5", "0.8.5", "scheduler"),
        Recipe("scheduler-0.32.0", "0.32.0", "scheduler"),
        Recipe("scheduler-0.35.0", "0.35.0", "scheduler"),
        Recipe("scheduler-0.36.0", "0.36.0", "scheduler"),
    )
}


def find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise InputError(f"Unknown environment {name!r}. Give one of: {', '.join(RECIPES)}.")
    return RECIPES[name]


def ensure_environment(name: str) -> Path:
    """The environment's folder, whose `bin/` has `python` and `vllm`. The first call builds it."""
    recipe = find_recipe(name)
    return cached_folder(name, _key(recipe), lambda folder: _build(recipe, folder))


def install_gib(name: str) -> float:
    """The disk space that `ensure_environment` has yet to take."""
    recipe = find_recipe(name)
    return 0 if is_cached(name, _key(recipe)) else recipe.size_gib


def _key(recipe: Recipe) -> str:
    # An environment links to the Python that made it, so that is part of the key.
    python = (sys.base_prefix, sys.version_info[:2], platform.machine())
    return repr((_REVISION, python, recipe.vllm_version, recipe.pins.read_text()))


def _build(recipe: Recipe, folder: Path) -> None:
    if sys.platform != "linux":
        raise InputError(f"vLLM's packages are for Linux, so {recipe.name} cannot be built here.")
    if recipe.kind == "cpu server" and (reason := cpu_server_unavailable()):
        raise InputError(f"Cannot build {recipe.name}: {reason}.")
    if (free_gib := shutil.disk_usage(folder).free / 2**30) < recipe.size_gib:
        raise InputError(
            f"{recipe.name} takes {recipe.size_gib} GiB, and {folder.parent} has {free_gib:.1f} "
            "free. Free some space, or set LORATWIN_CACHE to another folder."
        )
    note(f"Building the vLLM environment {recipe.name}, once, in {folder}")
    run([sys.executable, "-m", "venv", folder])
    packages = [line for line in recipe.pins.read_text().splitlines() if line[:1].isalnum()]
    if recipe.kind != "gpu server":
        _install_torch(recipe, folder)
        packages = [line for line in packages if not line.startswith(_TORCH_AND_CUDA)]
        packages.append(f"vllm=={recipe.vllm_version}")
    note(f"{recipe.name}: installing {len(packages)} packages")
    _install_exactly(folder, packages)
    if recipe.kind == "cpu server":
        adapt_to_cpu(folder, recipe.vllm_version)
    note(f"{recipe.name}: compiling bytecode")
    _compile_bytecode(recipe, folder)


def _install_torch(recipe: Recipe, folder: Path) -> None:
    """Through pip, whose settings may offer the small CPU build. A CUDA build works too."""
    note(f"{recipe.name}: installing torch")
    pip(folder, "install", "--no-compile", "--constraint", recipe.pins, "torch")
    pip(folder, "uninstall", "--yes", "triton")  # comes with a CUDA build, and needs a GPU


def _install_exactly(folder: Path, packages: list[str]) -> None:
    """uv is faster and shares files between environments, but ignores pip's settings."""
    listing = folder / "packages.txt"
    listing.write_text("\n".join(packages) + "\n")
    arguments = ("install", "--no-deps", "--requirement", listing)
    if importlib.util.find_spec("uv"):
        try:
            run([sys.executable, "-m", "uv", "pip", *arguments, "--python", folder])
            return
        except InputError:
            note("uv could not install them. Trying pip.")
    pip(folder, *arguments, "--no-compile")


def _compile_bytecode(recipe: Recipe, folder: Path) -> None:
    if recipe.kind == "scheduler":  # importing it compiles what is needed, and checks it
        run(scheduler_python(folder))
        return
    # Not `-m compileall`, which fails on the templates that some packages ship as .py files.
    code = "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2, workers=0)"
    run([folder / "bin" / "python", "-c", code, python_path(folder, "purelib")])
