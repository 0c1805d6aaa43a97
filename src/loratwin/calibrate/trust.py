"""Saying how far a profile can be trusted."""

from loratwin.profile import Profile

# For each error on held-out runs: its name, and the percentage above which it is poor.
_LIMITS = {
    "throughput_pct": ("throughput", 5),
    "tpot_pct": ("TPOT", 15),
    "kv_capacity_pct": ("KV capacity", 5),
    "wrong_verdict_pct": ("wrong verdicts", 20),
}


def describe_errors(profile: Profile) -> str:
    errors = profile.held_out_errors
    if "throughput_pct" not in errors:
        return f"WARNING: {profile.name} is UNCHECKED: it has no clean held-out run."
    known = [
        (label, errors[key], limit) for key, (label, limit) in _LIMITS.items() if key in errors
    ]
    stated = ", ".join(f"{label} {pct:.1f}%" for label, pct, _ in known)
    text = f"Held-out errors of {profile.name}: {stated}."
    poor = [f"{label} over {limit}%" for label, pct, limit in known if pct > limit]
    if not poor:
        return text
    return (
        f"{text}\nWARNING: this profile is POOR ({', '.join(poor)}). Do not size a server by it. "
        "Measure again on an otherwise idle machine, at standard effort."
    )
