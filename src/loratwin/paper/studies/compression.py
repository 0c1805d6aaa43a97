"""Where compressing adapters on the load path pays (after CacheGen)."""

import time
import zlib
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from numpy.typing import NDArray

from loratwin.core.profile import ModelShape, Profile
from loratwin.core.theme import new_figure
from loratwin.core.twin.mechanisms.compression import Compression
from loratwin.core.workload import Lengths, Workload
from loratwin.paper.report.costs import REQUEST_TOKENS
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import study
from loratwin.paper.studies.study import Context, Finding


class Codec(NamedTuple):
    bits: int
    is_entropy_coded: bool


class Packed(NamedTuple):
    content: bytes
    scales: NDArray[np.float16]


class CodecFigures(NamedTuple):
    size_share: float  # of 16-bit weights
    error_pct: float  # of the update B·A, in the Frobenius norm
    decode_ms_per_rank: float  # for a whole adapter, on one core


CODECS = {
    "8 bits": Codec(8, False),
    "8 bits, Huffman": Codec(8, True),
    "4 bits, Huffman": Codec(4, True),
}
# The profile has the first two tiers. The others are its disk, plus a network of so many Gbit/s.
TIERS = {"CPU memory": None, "Local disk": None, "10 Gbit/s": 10, "1 Gbit/s": 1}
_RANK, _ADAPTERS, _SLOTS, _RATE_PER_S = 16, 1000, 16, 0.3
_HEADINGS = {
    "codec": "Codec",
    "tier": "Stored in",
    "size_pct": "Size (%)",
    "error_pct": "Error (%)",
    "timed_decode_ms": "Decode (ms)",
    **{f"timed_change_{p}_{o}_pct": f"Latency change at {p}/{o} (%)" for p, o in REQUEST_TOKENS},
}


def run(context: Context) -> Finding:
    rows = []
    for (name, kind), seed in product(CODECS.items(), context.seeds):
        figures = measure_codec(context.llama.model, kind, _RANK, seed)
        row = {"codec": name, "seed": seed, "size_pct": 100 * figures.size_share}
        row |= {
            "error_pct": figures.error_pct,
            "timed_decode_ms": _RANK * figures.decode_ms_per_rank,
        }
        rows += [row | {"tier": tier} | _changes(context, tier, figures, seed) for tier in TIERS]
    runs = pd.DataFrame(rows)
    table = study.with_intervals(runs, ["codec", "tier"], _HEADINGS)
    figure, axes = new_figure(1, 3, 2.6, sharey=True)
    for axis, name in zip(axes, CODECS, strict=True):
        changes = table[table.codec == name].set_index("tier")[list(_HEADINGS)[5:]]
        changes.columns = [f"{prompt}/{output}" for prompt, output in REQUEST_TOKENS]
        style = {"cmap": "RdBu_r", "vmin": -60, "vmax": 60, "cbar": False, "linewidths": 1}
        sns.heatmap(changes, annot=True, fmt="+.0f", ax=axis, **style)
        axis.set(title=name, xlabel="Prompt/output tokens", ylabel="")
        axis.tick_params(rotation=0)
        axis.grid(visible=False)
    figure.suptitle("Change in mean request latency (%); blue is faster")
    provenance = (
        "Size, error and decode time are measured, on one CPU core, on random tensors of a "
        f"rank-{_RANK} Llama adapter's shapes (A uniform, B Gaussian), not on trained weights. "
        f"Latency: {simulated(context.llama)} Nearly every request loads an adapter, and the "
        f"whole load shrinks with its bytes. {context.seeds_note()}"
    )
    return Finding(figure, runs, table, provenance, _HEADINGS)


def _changes(context: Context, tier: str, figures: CodecFigures, seed: int) -> dict:
    profile, is_cpu = _with_network(context.llama, TIERS[tier]), tier == "CPU memory"
    compression = Compression(
        size_share=figures.size_share,
        decode_ms_per_rank=figures.decode_ms_per_rank,
        tier="cpu" if is_cpu else "disk",
    )
    rates_per_s, changes = [_RATE_PER_S / _ADAPTERS] * _ADAPTERS, {}
    for prompt, output in REQUEST_TOKENS:
        lengths = Lengths.fixed(prompt, output)
        traffic = Workload(rates_per_s, [_RANK] * _ADAPTERS, lengths, context.duration_s, seed)
        plain_ms, compressed_ms = (
            study.run_warm(
                profile, traffic, _SLOTS, cpu_slots=None if is_cpu else 2 * _SLOTS, mechanisms=each
            ).e2e.mean_ms
            for each in ((), (compression,))
        )
        changes[f"timed_change_{prompt}_{output}_pct"] = 100 * (compressed_ms / plain_ms - 1)
    return changes


def _with_network(profile: Profile, gbit_s: float | None) -> Profile:
    if gbit_s is None:
        return profile
    bytes_per_rank = profile.memory.kv_tokens_per_slot_rank * profile.model.kv_bytes_per_token
    rank_ms = profile.load.disk_rank_ms + 8 * bytes_per_rank / (gbit_s * 1e6)
    return profile.with_changes(load={"disk_rank_ms": rank_ms})


def encode(matrix: NDArray, codec: Codec) -> Packed:
    """Each row is scaled to its own largest value."""
    top = 2 ** (codec.bits - 1) - 1
    scales = (np.abs(matrix).max(axis=1, keepdims=True) / top).astype(np.float16)
    content = np.clip(np.rint(matrix / scales), -top, top).astype(np.int8).tobytes()
    if codec.is_entropy_coded:
        coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        content = coder.compress(content) + coder.flush()
    return Packed(content, scales)


def decode(packed: Packed, codec: Codec) -> NDArray[np.float32]:
    content = zlib.decompress(packed.content) if codec.is_entropy_coded else packed.content
    levels = np.frombuffer(content, np.int8).reshape(len(packed.scales), -1)
    return np.multiply(levels, packed.scales, dtype=np.float32)


def measure_codec(model: ModelShape, codec: Codec, rank: int, seed: int) -> CodecFigures:
    """On one layer of random weights: A uniform, as PEFT starts it, and B Gaussian."""
    generator = np.random.default_rng(seed)
    hidden, inner = model.hidden_size, model.intermediate_size
    kv_width = model.kv_heads * model.head_size
    sizes = [(hidden, hidden), (hidden, kv_width), (hidden, inner)] * 2 + [(inner, hidden)]
    pairs = [
        (generator.uniform(-1, 1, (rank, i)) / np.sqrt(i), generator.normal(0, 0.01, (rank, o)))
        for i, o in sizes
    ]
    matrices = [matrix for pair in pairs for matrix in pair]
    packed = [encode(matrix, codec) for matrix in matrices]
    times_s = []
    for _ in range(5):
        start_s = time.process_time()
        decoded = [decode(each, codec) for each in packed]
        times_s.append(time.process_time() - start_s)
    (a, b), (a_back, b_back) = pairs[1], decoded[2:4]
    update = b.T @ a
    packed_bytes = sum(len(each.content) + each.scales.nbytes for each in packed)
    return CodecFigures(
        size_share=packed_bytes / sum(2 * matrix.size for matrix in matrices),
        error_pct=float(100 * np.linalg.norm(b_back.T @ a_back - update) / np.linalg.norm(update)),
        decode_ms_per_rank=1e3 * min(times_s) * model.layers / rank,
    )
