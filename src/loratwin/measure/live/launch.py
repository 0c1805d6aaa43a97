"""What `vllm serve` is started with: its arguments, its environment, a model and adapters."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.core.estimate.config_keys import text_side
from loratwin.core.progress import note
from loratwin.core.storage.files import atomic_path
from loratwin.measure.live.gpus import Gpu
from loratwin.measure.live.journal import digest_of, write_json
from loratwin.measure.live.models import model_config, model_folder
from loratwin.measure.live.settings import ProfilingSettings
from loratwin.measure.live.start_plan import AdapterPool, Start, effort_of, plan_starts

INSIDE_FOLDER = Path(__file__).parent / "inside"
_MAX_MODEL_LEN = {"gpu": 4096, "cpu": 1024}
# A KV cache of 2,048 tokens, so that a server of about 20 requests at once preempts.
_CPU_ARGS = (
    "--dtype float32 --enforce-eager --block-size 32 "
    "--kv-cache-memory-bytes 1000000000 --num-gpu-blocks-override 64"
)
_OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# What a node without a CUDA toolkit or a network needs. The user's own values win.
_BARE_NODE = {
    # FlashInfer would compile its sampler at warm-up, and greedy requests never use it.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # vLLM asks NVIDIA's server for attention kernels, unless they are installed.
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "offline:",
}
# A socket's path has at most 107 bytes, and vLLM's file name takes 37 of them.
_LONGEST_SOCKET_FOLDER_BYTES = 70
_CPU_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
_SHOWN_CHARACTERS = 3000


def find_vllm(settings: ProfilingSettings) -> Path:
    if settings.vllm is None:
        from loratwin.measure.environments import ensure_environment

        kind = "server-gpu" if settings.device == "gpu" else "server-cpu"
        return ensure_environment(kind) / "bin" / "vllm"
    found = shutil.which(Path(settings.vllm).expanduser())
    if found is None:
        raise InputError(f"{settings.vllm} is not an executable. Give the path of `vllm`.")
    return Path(found).resolve()


def python_beside(vllm: Path) -> str:
    """The interpreter of vLLM's environment."""
    with vllm.open("rb") as script:
        first_line = script.readline(4096).decode(errors="replace")
    named = first_line.removeprefix("#!").split()
    for candidate in (str(vllm.with_name("python")), *named):
        if Path(candidate).name.startswith("python") and shutil.which(candidate):
            return candidate
    raise InputError(f"Found no Python beside {vllm}. Give the `vllm` inside its environment.")


def shared_args(settings: ProfilingSettings) -> list[str]:
    """What the profile records. The user's arguments come last, so they win."""
    return [
        *("--max-model-len", str(usual_model_len(settings))),
        "--skip-tokenizer-init",  # prompts are token ids
        *(("--load-format", "dummy") if settings.dummy_weights else ()),
        *(_CPU_ARGS.split() if settings.device == "cpu" else ()),
        *settings.server_args,
    ]


def measuring_args(settings: ProfilingSettings, max_model_len: int | None = None) -> list[str]:
    """What a start gets. A cache hit would hide work, so here the user's arguments do not win."""
    words = [*shared_args(settings), "--no-enable-prefix-caching"]
    if max_model_len:
        words[words.index("--max-model-len") + 1] = str(max_model_len)
    return words


def usual_model_len(settings: ProfilingSettings) -> int:
    return _within_positions(settings, _MAX_MODEL_LEN[settings.device])


def long_model_len(settings: ProfilingSettings, start: Start) -> int | None:
    """The longer limit of the one start that measures prefill attention, and None for the rest.

    The first start has the most KV cache. Behind a sliding window, attention stops growing.
    """
    config = text_side(model_config(settings.model))
    has_window = config.get("sliding_window") and config["use_sliding_window"]
    if start != plan_starts(settings)[0] or has_window or settings.sets_max_model_len:
        return None
    limit = _within_positions(settings, effort_of(settings).long_context_tokens)
    return limit if limit > usual_model_len(settings) else None


def _within_positions(settings: ProfilingSettings, limit: int) -> int:
    config = text_side(model_config(settings.model))
    return min(limit, config.get("max_position_embeddings") or config.get("n_positions") or limit)


def lora_args(start: Start, pool: AdapterPool, folder: Path) -> list[str]:
    if not start.slots:
        return []
    return [
        *("--enable-lora", "--max-loras", str(start.slots)),
        *("--max-lora-rank", str(start.max_rank), "--max-cpu-loras", str(len(pool.resident))),
        *("--lora-modules", *(f"{a.name}={folder / f'rank{a.rank}'}" for a in pool.registered)),
    ]


def server_environment(
    settings: ProfilingSettings, vllm: Path, devices: list[Gpu]
) -> dict[str, str]:
    # Without bytecode, importing vLLM takes five times as long.
    dropped = ("VLLM_API_KEY", "PYTHONDONTWRITEBYTECODE", "PYTHONHOME")
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    variables |= _OFFLINE | {
        "PYTHONPATH": str(INSIDE_FOLDER),
        "PYTHONUNBUFFERED": "1",
        # vLLM compiles kernels with tools from its own environment.
        "PATH": f"{vllm.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
    }
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER_BYTES:
        variables.setdefault("VLLM_RPC_BASE_PATH", "/tmp")
    if settings.device == "cpu":
        return variables | _CPU_VARIABLES
    return {
        **_BARE_NODE,
        **variables,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as nvidia-smi numbers them
        "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.number) for gpu in devices),
    }


def prepare_model(settings: ProfilingSettings, folder: Path) -> Path:
    if settings.dummy_weights:
        write_json(folder / "model" / "config.json", model_config(settings.model))
        return folder / "model"
    if with_weights := model_folder(settings.model):
        return with_weights
    raise InputError(f"{settings.model} is only a shape. Give a folder that holds weights.")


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
