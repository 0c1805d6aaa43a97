"""A vLLM server's `/metrics`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.profile.speculation import Drafts, require_same_speculation
from loratwin.core.storage.files import read_bytes
from loratwin.measure.observation import Observation

GENERATED = "vllm:generation_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_FIRST_TOKENS = "vllm:time_to_first_token_seconds_count"
_MOST_BYTES = 64 * 2**20


class Metrics(NamedTuple):
    samples: dict[str, list[Sample]]

    @classmethod
    def of(cls, text: str) -> "Metrics":
        """A ValueError says why they are not vLLM's."""
        samples = defaultdict(list)
        try:
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    samples[sample.name].append(sample)
        except (ValueError, IndexError):
            raise ValueError("/metrics is not in Prometheus' format") from None
        if GENERATED not in samples:
            raise ValueError(f"/metrics has no {GENERATED}, as with --disable-log-stats")
        return cls(dict(samples))

    @property
    def drafts(self) -> Drafts | None:
        """Since the server started, or None if it does not speculate."""
        if _ACCEPTED not in self.samples:
            return None
        first_tokens = self.total(_FIRST_TOKENS) or self.total("vllm:request_success_total")
        return Drafts(self.total(GENERATED) - first_tokens, self.total(_ACCEPTED))

    def total(self, *names: str) -> float:
        return sum(sample.value for name in names for sample in self.samples.get(name, ()))

    def labels(self, name: str) -> dict[str, str]:
        """Those that have a value, in the newest sample."""
        newest = max(self.samples.get(name, ()), key=lambda sample: sample.value, default=None)
        return {k: v for k, v in newest.labels.items() if v not in ("", "None")} if newest else {}


def with_counted_gain(
    estimate: Profile, observations: Sequence[Observation], saved: Path | None
) -> Profile:
    """Its tokens a step are as given, or by the saved metrics, or by the benchmarks' own counts."""
    counts = [each.drafts for each in observations if each.drafts]
    if counts:
        require_same_speculation(estimate.speculation, True, "The benchmark's result")
    if saved:
        try:
            drafts = Metrics.of(read_bytes(saved, _MOST_BYTES).decode("utf-8-sig")).drafts
        except ValueError as reason:
            if isinstance(reason, InputError):
                raise
            raise InputError(f"{saved}: {reason}. Save it with `curl URL/metrics`.") from None
        require_same_speculation(estimate.speculation, drafts is not None, str(saved))
        counts = [drafts] if drafts else []
    if estimate.speculation is None or estimate.speculation.tokens_per_step:
        return estimate
    if not (gain := counts and Drafts(*np.sum(counts, axis=0).tolist()).gain):
        raise InputError(
            "The server speculates, and nothing here counts its accepted drafts. Give --metrics, "
            "saved after it has served your traffic, or --tokens-per-step."
        )
    return estimate.with_tokens_per_step(min(gain, 1 + estimate.draft_tokens))
