"""The sizes of the profiled model's weights and of its random adapters."""

from loratwin.core.estimate.memory import GIB
from loratwin.core.profile.shapes import weight_bytes
from loratwin.measure.live.models import model_config, model_shape
from loratwin.measure.live.settings import ProfilingSettings


def weights_gib(settings: ProfilingSettings) -> float:
    """Without quantisation, and over all GPUs."""
    shape = model_shape(settings.model).model_copy(update={"dtype_bytes": _dtype_bytes(settings)})
    return weight_bytes(shape, _is_gated(settings)) / GIB


def adapter_tensor_bytes(settings: ProfilingSettings, rank: int) -> list[int]:
    """The A and B matrices of every linear layer."""
    shape = model_shape(settings.model)
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    mlp = [shape.intermediate_size] * (3 if _is_gated(settings) else 2)
    # One side of each linear layer is the hidden size, and these are the other sides.
    sides = [queries, keys, keys, queries, *mlp]
    widths = sides + [shape.hidden_size] * len(sides)
    return [width * rank * _dtype_bytes(settings) for width in widths] * shape.layers


def _dtype_bytes(settings: ProfilingSettings) -> int:
    """On a GPU, vLLM serves even a float32 model in 16 bits unless told otherwise."""
    dtype = settings.flags.get("--dtype", "float32" if settings.device == "cpu" else "auto")
    return 4 if dtype in ("float", "float32") else 2


def _is_gated(settings: ProfilingSettings) -> bool:
    config = model_config(settings.model)
    return config.get("hidden_act") == "silu" or str(config.get("model_type")).startswith("gemma")
