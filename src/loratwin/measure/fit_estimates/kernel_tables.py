"""Kernel efficiencies, fitted to the times that NVIDIA publishes in its `aisimulate` wheel."""

import fnmatch
import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from loratwin.core.errors import InputError
from loratwin.core.estimate.gpus import Gpu, known_gpus
from loratwin.core.estimate.kernels import (
    ACTIVATION_BYTES,
    AllReduce,
    DecodeAttention,
    KernelTable,
    LatentAttention,
    PrefillAttention,
    RecurrentState,
    Roofline,
    compute_ms,
    experts_touched,
    memory_ms,
)
from loratwin.core.estimate.quantization import BF16, SPEED_UP, WEIGHT_ONLY, WEIGHT_TYPES
from loratwin.core.progress import progress
from loratwin.core.storage.files import Frozen

Kernel = TypeVar("Kernel", bound=Frozen)
# Each GPU's folder, and the newest vLLM that all GPUs of its age were timed under.
_FOLDERS = {
    "a100-sxm-80gb": ("a100_sxm", "0.14.0"),
    "b200-sxm": ("b200_sxm", "0.24.0"),
    "h100-sxm": ("h100_sxm", "0.24.0"),
    "h200-sxm": ("h200_sxm", "0.24.0"),
    "l40s": ("l40s", "0.24.0"),
    "rtx-pro-6000-server": ("rtx_pro_6000_server", "0.24.0"),
}
# The tables' weight types, as our kernel and its bytes for each weight.
_TYPES = {
    "bfloat16": (BF16, 2.0),
    "fp8": ("fp8", 1.0),
    "fp8_block": ("fp8_block", 1.0),
    "nvfp4": ("fp4", WEIGHT_TYPES["fp4"].bytes_per_weight),
    "w4a16_mxfp4": ("mxfp4", WEIGHT_TYPES["mxfp4"].bytes_per_weight),
    "int4_wo": (WEIGHT_ONLY, WEIGHT_TYPES["w4a16"].bytes_per_weight),
}
_KV_BYTES = {"bfloat16": 2, "fp8": 1}
# A benchmark that repeats on less data than this reads it from these GPUs' large L2 cache, which
# a server never does. Under the lower size, the kernel's launch is most of its time.
_CACHED_BYTES = {"l40s": (2e6, 200e6), "rtx-pro-6000-server": (2e6, 260e6)}
_ROOFLINE_START = Roofline(
    launch_us=5, bandwidth_share=0.8, flops_share=0.6, overlap=2, activation_passes=1, idle_rows=8
)
# The skew at which `experts_touched` best follows the tables' routing, named power_law_1.01.
_TABLE_SKEWS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25)
_MOST_ROWS = 3000
_LATENT_VALUES, _LATENT_RANK = 576, 512  # DeepSeek's, for a token


def fit_kernel_tables(wheel: Path) -> tuple[dict[str, KernelTable], pd.DataFrame]:
    """Each GPU's kernels, and the mean error of each fit on its own rows."""
    tables, errors = {}, []
    try:
        with zipfile.ZipFile(wheel) as archive:
            for name in progress(_FOLDERS, "Fitting kernel tables", len(_FOLDERS)):
                fitter = _Fitter(archive, known_gpus()[name])
                tables[name] = fitter.table()
                errors += fitter.errors
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(
            f"{wheel} is not the wheel that envs/aisimulate.txt pins ({error}). Download that one."
        ) from error
    return tables, pd.DataFrame(errors, columns=["gpu", "kernel", "rows", "mean_error_pct"])


class _Fitter:
    def __init__(self, archive: zipfile.ZipFile, gpu: Gpu) -> None:
        self._archive, self._gpu = archive, gpu
        self.errors: list[tuple] = []

    def table(self) -> KernelTable:
        gemms = self._read("gemm", "gemm").query("1024 <= k <= 32768 and n >= 1024 and m <= 16384")
        experts = self._read("moe", "moe").query(
            "moe_ep_size == 1 and moe_tp_size <= 8 and inter_size >= 128 * moe_tp_size"
            " and distribution == 'power_law_1.01'"
            " and (num_experts <= 256 or moe_dtype == 'int4_wo')"
        )
        # These two ran untuned kernels on some GPUs, at a fraction of the other FP8 kernel's speed.
        gemms = gemms.query("gemm_dtype != 'fp8_block'")
        experts = experts[~experts.kernel_source.str.contains("modeloptfp8moe_flashinfer_cutlass")]
        if (is_faster := experts.moe_dtype == "w4a8_mxfp4_mxfp8").any():  # as vLLM's recipes choose
            others = experts[experts.moe_dtype != "w4a16_mxfp4"]
            experts = pd.concat([others, experts[is_faster].assign(moe_dtype="w4a16_mxfp4")])
        reduces = self._read("comm", "custom_allreduce").query(
            "backend == 'vllm_graph' and 2**11 <= message_size <= 2**27"
        )
        is_old = _FOLDERS[self._gpu.name][1] == "0.14.0"
        return KernelTable(
            gemm=self._by_type(gemms, "gemm_dtype", self._gemm),
            experts=self._by_type(experts, "moe_dtype", self._experts),
            decode=self._by_head("generation", self._decode),
            prefill=self._by_head("context", self._prefill),
            all_reduce={
                int(str(gpus)): self._all_reduce(rows) for gpus, rows in reduces.groupby("num_gpus")
            },
            latent={} if is_old else self._latent(),
            state=None if is_old else self._state(),
        )

    def _read(self, family: str, name: str) -> pd.DataFrame:
        folder, version = _FOLDERS[self._gpu.name]
        # An all-reduce depends on the machine's links, so it takes every machine that was timed.
        version = "*" if family == "comm" else version
        path = f"aisimulate_core/systems/data/{folder}/{family}/vllm/{version}/{name}_perf.parquet"
        paths = fnmatch.filter(self._archive.namelist(), path) or [path]
        tables = [pd.read_parquet(io.BytesIO(self._archive.read(each))) for each in sorted(paths)]
        return pd.concat(tables, ignore_index=True)

    def _by_type(self, rows: pd.DataFrame, column: str, fit: Callable) -> dict[str, Roofline]:
        known = rows[rows[column].isin(_TYPES)]
        return {
            _TYPES[str(kind)][0]: fit(part, *_TYPES[str(kind)])
            for kind, part in known.groupby(column)
        }

    def _by_head(self, phase: str, fit: Callable) -> dict[int, dict[int, Any]]:
        rows = self._read("attention", f"{phase}_attention")
        rows = rows[rows.get("window_size", rows.head_dim * 0) == 0]
        rows = rows.query("head_dim in (64, 128, 256) and num_heads <= 8 * num_key_value_heads")
        return {
            _KV_BYTES[str(kind)]: {
                int(str(size)): fit(part, _KV_BYTES[str(kind)])
                for size, part in its_rows.groupby("head_dim")
            }
            for kind, its_rows in rows.groupby("kv_cache_dtype")
        }

    def _gemm(self, rows: pd.DataFrame, kernel: str, weight_bytes: float) -> Roofline:
        rows = self._from_memory(rows, rows.n * rows.k * weight_bytes, skips_small=False)
        rows = _sampled(rows[rows.n * rows.k >= 4e6])
        work = self._product_work(rows.n * rows.k, rows.k, kernel, weight_bytes)
        tokens = rows.m.to_numpy(float)

        def ms(fit: Roofline) -> Any:
            # Small products have tiles of their own size, so no rows are idle.
            return fit.model_copy(update={"idle_rows": 0}).ms(work[0], work[1], tokens, 1, work[2])

        return self._fit(f"gemm {kernel}", rows, _ROOFLINE_START, ms).model_copy(
            update={"idle_rows": 0}
        )

    def _experts(self, rows: pd.DataFrame, kernel: str, weight_bytes: float) -> Roofline:
        rows = _sampled(rows)
        size = rows.inter_size / rows.moe_tp_size
        work = self._product_work(
            3 * rows.hidden_size * size, rows.hidden_size + size, kernel, weight_bytes
        )
        routed = (rows.num_tokens * rows.topk).to_numpy(float)
        fits = []
        for skew in _TABLE_SKEWS:
            shapes = zip(rows.num_tokens, rows.num_experts, rows.topk, strict=True)
            touched = np.array([experts_touched(*shape, skew) for shape in shapes])
            fits.append(
                _least_error(
                    rows,
                    _ROOFLINE_START,
                    lambda fit, n=touched: fit.ms(*work[:2], routed, n, work[2]),
                )
            )
        best, error_pct = min(fits, key=lambda pair: pair[1])
        self.errors.append((self._gpu.name, f"experts {kernel}", len(rows), error_pct))
        return best

    def _product_work(self, weights: Any, inputs: Any, kernel: str, weight_bytes: float) -> tuple:
        gpu, weights = self._gpu, weights.to_numpy(float)
        return (
            memory_ms(gpu, weights * weight_bytes),
            compute_ms(gpu, 2 * weights) / SPEED_UP.get(kernel, 1),
            memory_ms(gpu, inputs.to_numpy(float) * ACTIVATION_BYTES),
        )

    def _decode(self, rows: pd.DataFrame, kv_bytes: int) -> DecodeAttention:
        rows = rows.query("step >= 127 and batch_size <= 1024")
        rows = rows.assign(heads=rows.batch_size * rows.num_key_value_heads)
        rows = rows.assign(size_bytes=2 * kv_bytes * rows.heads * rows.step * rows.head_dim)
        rows = self._from_memory(rows, rows.size_bytes, skips_small=True)
        work = rows.heads.to_numpy(), memory_ms(self._gpu, rows.size_bytes.to_numpy())
        start = DecodeAttention(launch_us=10, kv_head_ns=10, bandwidth_share=0.8)
        return self._fit("decode attention", rows, start, lambda fit: fit.ms(*work))

    def _prefill(self, rows: pd.DataFrame, kv_bytes: int) -> PrefillAttention:
        rows = rows.query("isl >= 128 and batch_size * isl <= 32768 and num_heads >= 4")
        queries = (rows.batch_size * rows.isl * rows.num_heads * rows.head_dim).to_numpy(float)
        query_ms = memory_ms(self._gpu, queries * ACTIVATION_BYTES)
        pairs_ms = compute_ms(self._gpu, 4 * queries * rows.isl.to_numpy() / 2)
        start = PrefillAttention(launch_us=10, query_passes=4, flops_share=0.6)
        return self._fit("prefill attention", rows, start, lambda fit: fit.ms(query_ms, pairs_ms))

    def _latent(self) -> dict[int, LatentAttention]:
        """The tables time DeepSeek's whole module. What a longer context adds is its attention."""
        rows = self._read("mla", "mla_generation_module").query("num_heads >= 8")
        alike = rows.groupby(["kv_cache_dtype", "gemm_type", "num_heads", "batch_size"])
        shortest = alike.latency.transform("min")
        rows = rows.assign(latency=rows.latency - shortest, tokens=rows.batch_size * rows.step)
        fits = {}
        for kind, part in rows[(rows.latency > shortest) & (rows.step >= 1024)].groupby(
            "kv_cache_dtype"
        ):
            kv_bytes, tokens = _KV_BYTES[str(kind)], part.tokens.to_numpy(float)
            read_ms = memory_ms(self._gpu, tokens * _LATENT_VALUES * kv_bytes)
            operations = 2 * part.num_heads.to_numpy() * (_LATENT_VALUES + _LATENT_RANK)
            work = read_ms, compute_ms(self._gpu, tokens * operations)
            start = LatentAttention(bandwidth_share=0.7, flops_share=0.5)
            fits[kv_bytes] = self._fit(
                "latent attention", part, start, lambda fit, w=work: fit.ms(*w)
            )
        return fits

    def _state(self) -> RecurrentState:
        """A gated delta net's convolution and recurrence together, with a state in 32 bits."""
        sizes = ["phase", "batch_size", "seq_len", "num_k_heads", "num_v_heads", "head_v_dim"]
        kernels = self._read("linear_attention", "gdn").groupby([*sizes, "kernel_source"])
        rows = kernels.latency.median().groupby(sizes).agg(["sum", "size"]).query("size == 2")
        rows = rows.rename(columns={"sum": "latency"}).reset_index()
        is_decode, tokens = rows.phase == "generation", rows.batch_size * rows.seq_len
        rows = rows[is_decode | ((rows.seq_len >= 512) & tokens.between(2048, 32768))]
        state_bytes = 4 * rows.batch_size * rows.num_v_heads * rows.head_v_dim**2
        state_bytes = state_bytes * (rows.phase == "generation")
        rows = self._from_memory(
            rows.assign(state_bytes=state_bytes), state_bytes, skips_small=True
        )
        width = (2 * rows.num_k_heads + rows.num_v_heads) * rows.head_v_dim
        values = (rows.phase != "generation") * rows.batch_size * rows.seq_len * width
        state_ms = memory_ms(self._gpu, 2 * rows.state_bytes.to_numpy(float))
        token_ms = memory_ms(self._gpu, ACTIVATION_BYTES * values.to_numpy(float))

        def ms(fit: RecurrentState) -> Any:
            return (
                fit.launch_us / 1e3 + state_ms / fit.bandwidth_share + fit.prefill_passes * token_ms
            )

        start = RecurrentState(launch_us=5, bandwidth_share=0.7, prefill_passes=10)
        return self._fit("recurrent state", rows, start, ms)

    def _all_reduce(self, rows: pd.DataFrame) -> AllReduce:
        size_bytes = rows.message_size.to_numpy() * ACTIVATION_BYTES
        start = AllReduce(latency_us=5, root_mb_us=5, mb_us=5)
        return self._fit("all-reduce", rows, start, lambda fit: fit.ms(size_bytes))

    def _from_memory(self, rows: pd.DataFrame, size: pd.Series, skips_small: bool) -> pd.DataFrame:
        """Leave out the rows that were served from the L2 cache."""
        low, high = _CACHED_BYTES.get(self._gpu.name, (-1, -1)) if skips_small else (-1, -1)
        return rows[(rows.latency > memory_ms(self._gpu, size)) & ~size.between(low, high)]

    def _fit(self, label: str, rows: pd.DataFrame, start: Kernel, ms: Callable) -> Kernel:
        best, error_pct = _least_error(rows, start, ms)
        self.errors.append((self._gpu.name, label, len(rows), error_pct))
        return best


def _sampled(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sample(min(len(rows), _MOST_ROWS), random_state=0)


def _least_error(rows: pd.DataFrame, start: Kernel, ms: Callable) -> tuple[Kernel, float]:
    """Within each field's own bounds, by relative error, and robust to a kernel's odd sizes."""
    kind, measured_ms = type(start), rows.latency.to_numpy()
    names, limits = list(kind.model_fields), kind.model_json_schema()["properties"].values()
    low = [limit.get("minimum", 0.01) for limit in limits]
    high = [limit["maximum"] for limit in limits]

    def misfits(values: np.ndarray) -> np.ndarray:
        trial = start.model_copy(update=dict(zip(names, values, strict=True)))
        return np.log(ms(trial) / measured_ms)

    first = [getattr(start, name) for name in names]
    found = least_squares(misfits, first, bounds=(low, high), loss="soft_l1", f_scale=0.1)
    values = {name: round(value, 3) for name, value in zip(names, found.x, strict=True)}
    return kind(**values), 100 * float(np.abs(np.expm1(found.fun)).mean())
