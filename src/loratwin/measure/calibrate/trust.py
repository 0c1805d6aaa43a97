"""Saying how far a profile can be trusted."""

from loratwin.core.profile import Profile

# For each error on held-out runs: its name, and the percentage above which it is poor.
_LIMITS = {
    "throughput_pct": ("throughput", 5),
    "tpot_pct": ("TPOT", 15),
    "kv_capacity_pct": ("KV capacity", 5),
    "wrong_verdict_pct": ("wrong verdicts", 20),
}
ERROR_NAMES = {
    "throughput_pct": "throughput",
    "tpot_pct": "TPOT",
    "ttft_pct": "mean TTFT",
    "p50_ttft_pct": "median TTFT",
}


def costs_text(profile: Profile) -> dict[str, str]:
    """The costs that were observed, and those that are still estimated."""
    return {
        kind: ", ".join(cost for cost, its in profile.cost_basis.items() if its == kind) or "none"
        for kind in ("observed", "estimated")
    }


def with_statement(profile: Profile) -> Profile:
    """A corrected estimate states its own errors, in place of those of like set-ups."""
    if not (profile.estimate and profile.calibrated):
        return profile
    errors = profile.held_out_errors
    stated = ", ".join(f"{name} {errors[k]:.0f}%" for k, name in ERROR_NAMES.items() if k in errors)
    sentences = [
        "This profile is an estimate that measurements of one server corrected.",
        f"Its errors on held-out runs are: {stated}."
        if stated
        else "No run was held out to check it.",
        f"These costs are still estimated: {costs_text(profile)['estimated']}.",
    ]
    basis: dict[str, object] = {
        "statement": " ".join(sentences),
        "error_pct": errors.get("tpot_pct", profile.estimate.error_pct),
        "cautions": (),
        "lora_cautions": () if profile.calibrated.max_adapters else profile.estimate.lora_cautions,
    }
    return profile.with_changes(estimate=basis)


def describe_errors(profile: Profile) -> str:
    errors = profile.held_out_errors
    if not errors.keys() & {"throughput_pct", "tpot_pct"}:
        return f"WARNING: {profile.name} is UNCHECKED: it has no clean held-out run."
    known = [
        (label, errors[key], limit) for key, (label, limit) in _LIMITS.items() if key in errors
    ]
    stated = ", ".join(f"{label} {pct:.1f}%" for label, pct, _ in known)
    text = f"Held-out errors of {profile.name}: {stated}."
    poor = [f"{label} over {limit}%" for label, pct, limit in known if pct > limit]
    if not poor:
        return text
    mend = "Measure again on an otherwise idle machine, at standard effort."
    if profile.estimate:
        mend = "Check that the flags describe the server, and that it had no other load."
    return (
        f"{text}\nWARNING: this profile is POOR ({', '.join(poor)}). Do not size a server by it. "
        + mend
    )
