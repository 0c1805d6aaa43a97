"""How much slower than its profile a real server may be, by the profile's own evidence."""

import math
import shlex
from typing import Literal, NamedTuple

from loratwin.core.errors import require_between
from loratwin.core.profile.schema import MOST_SLOWER, Profile

# A target is met even on the slower server, only on the profile's own, or on neither.
Verdict = Literal["meets", "unsure", "misses"]
# Normal errors stay under twice their mean size in 19 cases of 20, on the slow side.
_TIMES_MEAN_ERROR = 2
# A few held-out runs can be lucky, and a server's speed drifts from day to day.
_LEAST_SLOWER = 0.05
_UNCHECKED_SLOWER = 0.25
_BEYOND_TIMES = 1.5


class Margin(NamedTuple):
    slower: float
    basis: str  # one line, for people


def margin_of(
    profile: Profile, has_lora: bool, slower: float | None = None, rate_per_s: float = 0
) -> Margin:
    """`slower` is the user's own margin, if any. `rate_per_s` is of all the traffic."""
    own, evidence = _by_evidence(profile, has_lora, rate_per_s)
    if slower is not None:
        require_between("--slower in %", 100 * slower, 0, 100 * MOST_SLOWER)
    if slower is None or slower == own:
        return Margin(own, f"Judged on servers {own:.0%} slower than the profile. {evidence}")
    judged = f"Judged on servers {100 * slower:.4g}% slower than the profile, as you asked"
    return Margin(slower, f"{judged}; its evidence calls for {own:.0%}. {evidence}")


def what_would_settle(profile: Profile) -> str:
    """The line that goes with an unsure verdict."""
    line = shlex.join(["vllm", "serve", profile.model.name, *profile.server_args])
    gpu_type = profile.estimate.gpu_type if profile.estimate else "TYPE"
    words = ["--url", "URL", "--gpu-type", gpu_type, "--serve", line, "--out", "my-server"]
    return f"To settle it, measure one running server: loratwin profile {shlex.join(words)}"


def _by_evidence(profile: Profile, has_lora: bool, rate_per_s: float) -> tuple[float, str]:
    errors, basis, known = profile.held_out_errors, profile.estimate, profile.calibrated
    in_speed = {"TPOT": errors.get("tpot_pct"), "throughput": errors.get("throughput_pct")}
    held_out = [(pct, name) for name, pct in in_speed.items() if pct is not None]
    slower, evidence = _UNCHECKED_SLOWER, "No held-out run has checked the profile."
    if held_out:
        pct, name = max(held_out)
        slower = min(MOST_SLOWER, max(_LEAST_SLOWER, round(_TIMES_MEAN_ERROR * pct / 100, 2)))
        evidence = f"On held-out runs, its mean error in {name} is {pct:.1f}%."
    is_alike = held_out and known and (known.max_adapters or not has_lora)
    estimated = (basis.lora_slower if has_lora else basis.slower) if basis else 0
    is_beyond = known and rate_per_s > _BEYOND_TIMES * known.max_rate_per_s
    if basis and is_alike and is_beyond and profile.cost_basis.get("decode_token") != "observed":
        # The level of the costs is known, but how they grow with the load is still the estimate's.
        slower = round(math.hypot(slower, estimated), 2)
        return slower, f"{evidence} They had lighter traffic than this."
    if basis is None or is_alike:
        return slower, evidence
    if held_out:
        return max(slower, estimated), f"{evidence} None of them had adapters."
    return estimated, estimate_statement(profile, has_lora)


def estimate_statement(profile: Profile, has_lora: bool) -> str:
    """Empty for a measured profile."""
    if (basis := profile.estimate) is None:
        return ""
    return " ".join([basis.statement, *basis.cautions, *(basis.lora_cautions * has_lora)])
