"""Where compressing adapters on the load path pays (after CacheGen)."""

from itertools import product

import pandas as pd
import seaborn as sns

from loratwin.core.profile import Profile
from loratwin.core.theme import new_figure
from loratwin.core.twin.mechanisms.compression import Compression
from loratwin.core.workload import Lengths, Workload
from loratwin.paper.report.provenance import simulated
from loratwin.paper.studies import codec, trials
from loratwin.paper.studies.frame import Context, Finding

CODECS = {
    "8 bits": codec.Codec(8, False),
    "8 bits, Huffman": codec.Codec(8, True),
    "4 bits, Huffman": codec.Codec(4, True),
}
LENGTHS = ((23, 27), (250, 231), (423, 357))
# The profile has the first two tiers. The others are its disk, plus a network of so many Gbit/s.
TIERS = {"CPU memory": None, "Local disk": None, "10 Gbit/s": 10, "1 Gbit/s": 1}
_RANK, _ADAPTERS, _SLOTS, _RATE_PER_S = 16, 1000, 16, 0.3
_HEADINGS = {
    "codec": "Codec",
    "tier": "Stored in",
    "size_pct": "Size (%)",
    "error_pct": "Error (%)",
    "decode_ms": "Decode (ms)",
    **{f"change_{p}_{o}_pct": f"Latency change at {p}/{o} (%)" for p, o in LENGTHS},
}


def run(context: Context) -> Finding:
    rows = []
    for (name, kind), seed in product(CODECS.items(), context.seeds):
        figures = codec.measure(context.llama.model, kind, _RANK, seed)
        row = {"codec": name, "seed": seed, "size_pct": 100 * figures.size_share}
        row |= {"error_pct": figures.error_pct, "decode_ms": _RANK * figures.decode_ms_per_rank}
        rows += [row | {"tier": tier} | _changes(context, tier, figures, seed) for tier in TIERS]
    runs = pd.DataFrame(rows)
    table = trials.with_intervals(runs, ["codec", "tier"], list(_HEADINGS)[2:])
    figure, axes = new_figure(1, 3, 2.6, sharey=True)
    for axis, name in zip(axes, CODECS, strict=True):
        changes = table[table.codec == name].set_index("tier")[list(_HEADINGS)[5:]]
        changes.columns = [f"{prompt}/{output}" for prompt, output in LENGTHS]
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
        f"whole load shrinks with its bytes. {trials.seeds_note(context)}"
    )
    return Finding(figure, runs, table, provenance, trials.interval_headings(_HEADINGS, table))


def _changes(context: Context, tier: str, figures: codec.CodecFigures, seed: int) -> dict:
    profile, is_cpu = _with_network(context.llama, TIERS[tier]), tier == "CPU memory"
    compression = Compression(
        size_share=figures.size_share,
        decode_ms_per_rank=figures.decode_ms_per_rank,
        tier="cpu" if is_cpu else "disk",
    )
    rates_per_s, changes = [_RATE_PER_S / _ADAPTERS] * _ADAPTERS, {}
    for prompt, output in LENGTHS:
        lengths = Lengths.fixed(prompt, output)
        traffic = Workload(rates_per_s, [_RANK] * _ADAPTERS, lengths, context.duration_s, seed)
        plain_ms, compressed_ms = (
            trials.run_warm(
                profile, traffic, _SLOTS, cpu_slots=None if is_cpu else 2 * _SLOTS, mechanisms=each
            ).e2e.mean_ms
            for each in ((), (compression,))
        )
        changes[f"change_{prompt}_{output}_pct"] = 100 * (compressed_ms / plain_ms - 1)
    return changes


def _with_network(profile: Profile, gbit_s: float | None) -> Profile:
    if gbit_s is None:
        return profile
    bytes_per_rank = profile.memory.kv_tokens_per_slot_rank * profile.model.kv_bytes_per_token
    rank_ms = profile.load.disk_rank_ms + 8 * bytes_per_rank / (gbit_s * 1e6)
    return profile.with_changes(load={"disk_rank_ms": rank_ms})
