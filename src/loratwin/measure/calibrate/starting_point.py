"""The estimate that calibration starts from, for the set-up that was measured."""

import re
from typing import NamedTuple

from loratwin.core.errors import InputError
from loratwin.core.estimate import memory
from loratwin.core.estimate.constants import shipped_constants
from loratwin.core.estimate.gpus import Gpu, gpu_with_memory, known_gpus
from loratwin.core.estimate.model_files import ModelFiles
from loratwin.core.estimate.profile import profile_of
from loratwin.core.estimate.server import Options, Server
from loratwin.core.profile import Profile, Setup
from loratwin.core.profile.engine import flags_of
from loratwin.core.profile.memory import SlotTensors
from loratwin.core.profile.physics import Physics
from loratwin.core.profile.shapes import config_of


class StartingPoint(NamedTuple):
    """What the estimate knows the form of. A part is None where it does not apply."""

    slot_tensors: SlotTensors | None = None
    estimate: Profile | None = None

    @property
    def physics(self) -> Physics | None:
        return self.estimate.physics if self.estimate else None


def starting_point(setup: Setup, gpu: Gpu | None = None) -> StartingPoint:
    """Any NVIDIA GPU has the allocator's rounding, but only a known one has estimated costs."""
    gpu = gpu or _known_gpu(setup.device)
    if not (gpu or re.search("nvidia|tesla", setup.device, re.IGNORECASE)):
        return StartingPoint()
    try:
        server = _server(setup, gpu or gpu_with_memory(setup.device_memory_gib))
        estimate = profile_of(server, shipped_constants()) if gpu else None
    except InputError:  # a flag that the estimate does not cover
        return StartingPoint()
    if estimate:
        estimate = estimate.model_copy(update={"server_args": setup.server_args})
    return StartingPoint(memory.slot_tensors(server), estimate)


def _known_gpu(device: str) -> Gpu | None:
    label = device.rpartition(" × ")[2]
    return next((gpu for gpu in known_gpus().values() if gpu.label == label), None)


def _server(setup: Setup, gpu: Gpu) -> Server:
    flags, engine = flags_of(setup.server_args), setup.engine
    options = Options(
        tensor_parallel=setup.gpus_per_server,
        quantization=flags.get("--quantization"),
        kv_dtype=flags.get("--kv-cache-dtype"),
        dtype=flags.get("--dtype"),
        vllm_version=engine.vllm_version,
        max_num_seqs=engine.max_sequences,
        max_num_batched_tokens=engine.max_batched_tokens,
        max_model_len=engine.max_model_len,
        async_scheduling=engine.async_scheduling,
        enforce_eager=engine.graph_tokens == 0,
        fully_sharded_loras="--fully-sharded-loras" in flags,
    )
    return Server(gpu, ModelFiles(setup.model.name, config_of(setup.model)), options)
