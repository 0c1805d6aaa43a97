"""Run vLLM's own LoRA layers and Punica wrapper with nothing but torch and Triton.

`vllm.lora` and `vllm.envs` are imported unchanged. The rest of vLLM needs its compiled extensions
and many dependencies, so stand-ins that describe one CUDA GPU take its place.
"""

import contextlib
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from shapes import Projection

DEVICE = "cuda"
DTYPE = torch.bfloat16
MAX_TOKENS = 8192
VOCAB_SIZE = 128256  # Only scales some indices in the metadata.


class Vllm:
    """The LoRA code of the vLLM in `folder`, or of the installed one. A process can hold one."""

    def __init__(self, folder: Path | None) -> None:
        sys.meta_path.insert(0, _StandInFinder(_find_package(folder)))
        self.version: str = importlib.import_module("vllm._version").__version__
        self._layers = importlib.import_module("vllm.lora.layers")
        self._base_layers = importlib.import_module("vllm.model_executor.layers.linear")
        self._punica = importlib.import_module("vllm.lora.punica_wrapper.punica_gpu")
        self._kernel_utils = importlib.import_module("vllm.lora.ops.triton_ops.utils")
        # 0.8.5 has biases and extra vocabulary, and keeps host matrices transposed.
        self.is_legacy = hasattr(self._punica.PunicaWrapperBase, "_apply_bias")

    def new_layer(self, projection: Projection, slots: int, max_rank: int) -> Any:
        """vLLM's LoRA layer for a projection, with its slots allocated."""
        if len(projection.outputs) > 1:
            base = self._base_layers.MergedColumnParallelLinear()
            layer_class = self._layers.MergedColumnParallelLinearWithLoRA
        else:
            base = self._base_layers.RowParallelLinear()
            layer_class = self._layers.RowParallelLinearWithLoRA
        base.weight = torch.empty(0, device=DEVICE)
        base.tp_size, base.tp_rank = 1, 0
        base.input_size = base.input_size_per_partition = projection.inputs
        base.output_size = base.output_size_per_partition = sum(projection.outputs)
        base.output_sizes = list(projection.outputs)
        layer = layer_class(base)
        layer.create_lora_weights(slots, _lora_config(slots, max_rank))
        return layer

    def forget_layers(self) -> None:
        """Empty the kernels' tables of strides, which are keyed by addresses that torch reuses."""
        self._kernel_utils._LORA_A_PTR_DICT.clear()
        self._kernel_utils._LORA_B_PTR_DICT.clear()

    def new_wrapper(self, slots: int, specialize: bool = False) -> Any:
        config = _lora_config(slots, specialize=specialize)
        return self._punica.PunicaWrapperGPU(
            MAX_TOKENS, MAX_TOKENS, DEVICE, max_loras=slots, lora_config=config
        )

    def set_batch(self, wrapper: Any, token_ids: Sequence[int], request_ids: Sequence[int]) -> None:
        """Prepare a step's metadata. Adapter n sits in slot n - 1, and 0 means no adapter."""
        mapping = SimpleNamespace(
            index_mapping=token_ids, prompt_mapping=request_ids, is_prefill=True
        )
        slot_ids = list(range(1, wrapper.max_loras + 1))
        extra_vocab = (256,) if self.is_legacy else ()
        wrapper.update_metadata(mapping, slot_ids, wrapper.max_loras + 1, VOCAB_SIZE, *extra_vocab)

    def add_lora(self, wrapper: Any, layer: Any, x: torch.Tensor, y: torch.Tensor) -> None:
        """Shrink and expand, as a layer's forward pass calls them."""
        bias = (None,) if self.is_legacy else ()
        weights = (layer.lora_a_stacked, layer.lora_b_stacked, *bias)
        wrapper.add_lora_linear(y, x, *weights, 1.0, layer.output_slices)

    def shrink(self, wrapper: Any, layer: Any, x: torch.Tensor, buffer: torch.Tensor) -> None:
        """The first half of `add_lora`, with the zeroing of its buffer."""
        if self.is_legacy:
            buffer.zero_()
        wrapper.add_shrink(buffer, x, layer.lora_a_stacked, 1.0)

    def expand(self, wrapper: Any, layer: Any, buffer: torch.Tensor, y: torch.Tensor) -> None:
        bias = (None,) if self.is_legacy else ()
        wrapper.add_expand(y, buffer, layer.lora_b_stacked, *bias, layer.output_slices)

    def pinned_weights(self, projection: Projection, rank: int) -> tuple[Any, ...]:
        """What `set_lora` takes after the slot: matrices pinned one by one, as vLLM pins them."""

        def pinned(rows: int, columns: int) -> torch.Tensor:
            matrix = torch.full((rows, columns), 0.01, dtype=DTYPE)
            return (matrix.t() if self.is_legacy else matrix).pin_memory()

        a = [pinned(rank, projection.inputs) for _ in projection.outputs]
        b = [pinned(size, rank) for size in projection.outputs]
        embeddings = (None,) if self.is_legacy else ()
        return (a, b, *embeddings) if len(a) > 1 else (a[0], b[0], *embeddings)


def _lora_config(slots: int, max_rank: int = 0, specialize: bool = False) -> SimpleNamespace:
    return SimpleNamespace(
        max_loras=slots,
        max_lora_rank=max_rank,
        lora_dtype=DTYPE,
        specialize_active_lora=specialize,
        fully_sharded_loras=False,
        bias_enabled=False,
        split_k_reduction="atomic",
    )


def _find_package(folder: Path | None) -> Path:
    if folder is None:
        spec = importlib.util.find_spec("vllm")
        if spec is None or spec.origin is None:
            raise SystemExit("vLLM is not installed: name an unpacked wheel with --vllm.")
        return Path(spec.origin).parent
    if not (folder / "vllm" / "lora").is_dir():
        raise SystemExit(f"{folder} holds no vllm/lora folder.")
    return folder / "vllm"


def _to_device(data: Any, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.tensor(data, dtype=dtype, pin_memory=True).to(device, non_blocking=True)


def _refuse_custom_op(*_args: Any, **_options: Any) -> None:
    raise AttributeError("On this error, vLLM calls its kernels without torch.ops.")


def _capability() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


# The names from outside `vllm.lora` that the measured code really uses.
_WORKING_NAMES: dict[str, Any] = {
    "HAS_TRITON": True,
    "triton": triton,
    "tl": tl,
    "async_tensor_h2d": _to_device,
    "direct_register_custom_op": _refuse_custom_op,
    "divide": lambda total, parts: total // parts,
    "get_tensor_model_parallel_rank": lambda: 0,
    "get_tensor_model_parallel_world_size": lambda: 1,
    "gpu_sync_allowed": contextlib.nullcontext,
    "init_logger": lambda _name: SimpleNamespace(warning_once=lambda *_: None),
    "current_platform": SimpleNamespace(
        dispatch_key="CUDA",
        is_cuda=lambda: True,
        has_device_capability=lambda wanted: _capability() >= wanted,
        is_device_capability=lambda wanted: _capability() == wanted,
    ),
}


class _StandIn(ModuleType):
    """A module in which any other name is an empty class, enough to import and to subclass."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (self.__name__, name) == ("vllm", "envs"):
            return importlib.import_module("vllm.envs")
        if name == "MergedColumnParallelLinear":
            value: Any = type(name, (self.ColumnParallelLinear,), {})
        else:
            value = _WORKING_NAMES.get(name) or type(name, (), {})
        setattr(self, name, value)
        return value


class _StandInFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    REAL = ("vllm.lora", "vllm.envs", "vllm._version")
    REPLACED = ("vllm", "transformers", "huggingface_hub")

    def __init__(self, package: Path) -> None:
        self.package = package

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.REPLACED or name.startswith(self.REAL):
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "vllm":
            module.__path__ = [str(self.package)]
