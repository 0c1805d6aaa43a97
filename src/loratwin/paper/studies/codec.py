"""Quantising and entropy-coding LoRA weights, for real."""

import time
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import ModelShape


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


def measure(model: ModelShape, codec: Codec, rank: int, seed: int) -> CodecFigures:
    """On one layer of random weights: A uniform, as PEFT starts it, and B Gaussian."""
    generator, hidden, inner = (
        np.random.default_rng(seed),
        model.hidden_size,
        model.intermediate_size,
    )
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
