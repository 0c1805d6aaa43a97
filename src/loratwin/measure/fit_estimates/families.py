"""The public runs of hybrids, of latent attention and of speculation: what their rows leave out."""

from dataclasses import replace
from typing import Any

import pandas as pd

from loratwin.measure.fit_estimates.public_runs import Figures, PublicRun

# Sources that are one site, or a site that has dense runs too.
_SITES = {
    **{f"{site}-{kind}": site for site in ("cloudrift", "mlenergy") for kind in ("hybrid", "mla")},
    **{f"{site}-mla": site for site in ("gpustack", "inferencex")},
    **dict.fromkeys(("a10g-hybrid", "a10g-hybrid2"), "a10g-small"),
    "a10g-speculative": "a10g-8b",
}
# ML.ENERGY does not give its prompts. These are assumed from the kind of each data set.
_PROMPT_TOKENS = {"lm-arena-chat": 600, "gpqa": 250}
_STEADY_ROUNDS = 4
_CLOUDRIFT_VERSION = "0.16.0"  # the latest on the day of its runs that name none


def completed(rows: pd.DataFrame) -> pd.DataFrame:
    """Those of `families.csv` that can be replayed, in the terms of the other tables."""
    # The twin has no expert parallelism, and a gain says nothing without the drafts' acceptance.
    is_known = rows.speculative.isna() | rows.acceptance_length.notna()
    is_known |= rows.source == "a10g-speculative"
    rows = rows[is_known & ~rows["flags"].astype(str).str.contains("expert_parallel")]
    is_steady = rows.source == "mlenergy-hybrid"
    batch = rows.note.str.extract(r"mean batch ([\d.]+)")[0].astype(float)
    is_nvfp4 = (rows["shape"] == "kimi-k2.5") & (rows.weight_dtype == "fp4")
    return rows.assign(
        is_test=rows.source.isin(["cloudrift-mla", "a10g-speculative"])
        | (is_steady & (rows.gpu == "b200-sxm")),
        source=rows.source.replace(_SITES),
        shape=rows["shape"].mask(is_nvfp4, "kimi-k2.5-nvfp4"),
        vllm_version=rows.vllm_version.fillna(_CLOUDRIFT_VERSION),
        proxy_prompt_tokens=rows.proxy_prompt_tokens.fillna(rows.length_spread.map(_PROMPT_TOKENS)),
        # Its throughput is of the steady state, so it is taken as each request's time for a token.
        median_tpot_ms=rows.median_tpot_ms.mask(is_steady, 1e3 * batch / rows.output_tok_s),
        output_tok_s=rows.output_tok_s.mask(is_steady),
        mean_output_tokens=rows.mean_output_tokens.fillna(rows.proxy_output_tokens),
        arrivals=rows.arrivals.replace({"poisson": "stretched"}),
        requests=rows.requests.mask(is_steady, _STEADY_ROUNDS * rows.load),
    )


def as_gains(runs: list[PublicRun], rows: list[Any]) -> list[PublicRun]:
    """A run that speculates is held against the same one without.

    If its acceptance is not given, the run of one client tells it, and is then not scored.
    """
    by_id = {run.run_id: run for run in runs}
    plain = {(r.source, r.shape, r.load): r.run_id for r in rows if not r.speculative}
    alone: dict[tuple, PublicRun] = {}
    for row in sorted((row for row in rows if row.speculative), key=lambda row: row.load):
        baseline = by_id[row.baseline_run or plain[row.source, row.shape, row.load]]
        own, other = by_id[row.run_id].measured, baseline.measured
        gain = Figures(
            own.tpot_ms / other.tpot_ms, output_tok_s=own.output_tok_s / other.output_tok_s
        )
        run = replace(by_id[row.run_id], measured=gain, baseline=baseline)
        if row.acceptance_length is None:
            first = alone.setdefault((row.shape, row.speculative), run)
            run = replace(
                run, acceptance_from=first, caveat="tells the acceptance" * (run is first)
            )
        by_id[row.run_id] = run
    # The dense runs of a source of speculation are there only to be held against.
    only_against = {row.run_id for row in rows if row.family == "dense" and not row.speculative}
    return [run for run_id, run in by_id.items() if run_id not in only_against]
