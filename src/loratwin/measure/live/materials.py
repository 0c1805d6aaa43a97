"""The files that a server needs: the model's folder, and a random adapter of each rank."""

import subprocess
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.core.progress import note
from loratwin.core.storage.files import atomic_path
from loratwin.measure.live.command import INSIDE_FOLDER, python_beside
from loratwin.measure.live.journal import digest_of, write_json
from loratwin.measure.live.models import BUILT_IN, model_config, model_folder
from loratwin.measure.live.settings import ProfilingSettings

_SHOWN_CHARACTERS = 3000


def prepare_model(settings: ProfilingSettings, folder: Path) -> Path:
    if settings.dummy_weights:
        write_json(folder / "model" / "config.json", model_config(settings.model))
        return folder / "model"
    if settings.model.lower() in BUILT_IN:
        raise InputError(f"{settings.model} is only a shape. Give a folder that holds weights.")
    return model_folder(settings.model)


def prepare_adapters(
    settings: ProfilingSettings, work: Path, model: Path, vllm: Path, variables: dict[str, str]
) -> Path:
    """Made once, and shared by all the starts in `work`."""
    folder = work / "adapters" / digest_of(model_config(settings.model), settings.ranks)
    ranks = [str(rank) for rank in settings.ranks]
    if all((folder / f"rank{rank}").exists() for rank in ranks):
        return folder
    note(f"Making random adapters of rank {', '.join(ranks)}.")
    with atomic_path(folder / "made") as scratch:
        script = INSIDE_FOLDER / "loratwin_adapters.py"
        command = [python_beside(vllm), str(script), str(model), str(scratch), *ranks]
        try:
            made = subprocess.run(
                command,
                env=variables,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=settings.start_timeout_s,
            )
        except subprocess.TimeoutExpired as error:
            raise InputError("Making the adapters timed out. Raise start_timeout_s.") from error
        if made.returncode:
            raise InputError(
                f"Cannot make adapters for {settings.model}:\n{made.stderr[-_SHOWN_CHARACTERS:]}"
            )
        for adapter in list(scratch.iterdir()):
            # A start on another GPU may have been faster, and be reading its copy now.
            try:
                adapter.rename(folder / adapter.name)
            except OSError:
                if not (folder / adapter.name).exists():
                    raise
    return folder
