"""The cost of each unit of LoRA's work, fitted to this project's own kernel times."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.estimate.gpus import known_gpus
from loratwin.core.estimate.kernels import TIMED_GPU, LoraTimes
from loratwin.core.estimate.read_config import read_architecture
from loratwin.core.profile import EngineSettings, StepShape
from loratwin.core.profile.costs import Physics, StepCosts
from loratwin.core.profile.step_time import lora_time, server_costs

_MODEL = "llama-3.1-8b"
_NOT_OF_KERNELS = ("host_tensor_us", "gpu_tensor_us", "lookup_us", "listed_adapter_us")


def fit_lora_times(folder: Path) -> tuple[dict[str, LoraTimes], pd.DataFrame]:
    """By vLLM version, on one model's grid. The errors are on its unseen random steps."""
    names = ("kernels", "loads", "lookups")
    kernels, loads, lookups = (pd.read_csv(folder / f"{name}.csv") for name in names)
    model, gpu = read_architecture(BUILT_IN[_MODEL][1], _MODEL), known_gpus()[TIMED_GPU]
    linears, nothing = model.linears(), dict.fromkeys(LoraTimes.model_fields, 0.0)
    units = {name: LoraTimes(**nothing | {name: 1.0}) for name in nothing}
    fitted, errors = {}, []
    for version, steps in kernels.query("model == @_MODEL and specialize == 0").groupby("vllm"):
        counts = pd.DataFrame(
            {
                name: _ms(Physics(lora=unit.kernel_costs(linears, gpu, version != "0.8.5")), steps)
                for name, unit in units.items()
                if name not in _NOT_OF_KERNELS
            }
        ).div(steps.layer_us * model.shape.layers / 1e3, axis=0)
        is_grid = steps["sample"] == "grid"
        costs = pd.Series(nnls(counts[is_grid], np.ones(is_grid.sum()))[0], counts.columns)
        error_pct = 100 * (counts[~is_grid] @ costs - 1).abs().mean()
        errors.append((TIMED_GPU, f"LoRA, vLLM {version}", int((~is_grid).sum()), error_pct))
        whole = loads[(loads.model == _MODEL) & (loads.vllm == version)].query("rank == max_rank")
        unit_load = units["host_tensor_us"].load_costs(linears, linears, gpu)
        costs["host_tensor_us"] = whole.host_ms.median() / unit_load.cpu_ms
        start_ms = whole.gpu_ms - unit_load.copy_rank_ms * whole["rank"]
        costs["gpu_tensor_us"] = start_ms.median() / unit_load.cpu_ms
        costs["lookup_us"], costs["listed_adapter_us"] = _lookup_us(
            lookups[lookups.vllm == version]
        )
        fitted[str(version)] = LoraTimes(**costs.round(3))
    return fitted, pd.DataFrame(errors, columns=["gpu", "kernel", "rows", "mean_error_pct"])


def _lookup_us(steps: pd.DataFrame) -> np.ndarray:
    counts = np.column_stack([steps.adapters, steps.adapters * steps.cpu_adapters])
    return nnls(counts / (1e3 * steps.host_ms.to_numpy()[:, None]), np.ones(len(steps)))[0]


def _ms(physics: Physics, steps: pd.DataFrame) -> pd.Series:
    """A skewed step is one prompt beside a decode for each other adapter."""
    decodes = steps.tokens.where(steps.layout != "skewed", (steps.adapters - 1).clip(lower=0))
    shape = StepShape(
        steps.slots, steps.max_rank, decodes, steps.tokens - decodes, 0, steps.adapters
    )
    engine = EngineSettings.model_construct()
    costs = server_costs(vars(StepCosts(base_ms=1)), physics, engine, steps.slots, steps.max_rank)
    return 1e3 * lora_time(costs, shape)
