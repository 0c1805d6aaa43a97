"""Some traffic that a server got, and the latencies that were seen from outside."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.profile import Profile
from loratwin.core.profile.speculation import Drafts
from loratwin.core.twin import Outcome, ServerConfig, simulate
from loratwin.core.workload import Replay

THROUGHPUT = "output_tok_s"
LATENCIES = ("mean_tpot_ms", "p10_ttft_ms", "p50_ttft_ms", "p90_ttft_ms", "mean_ttft_ms")
_LEAST_FOR_A_TEST = 4


class Observation(NamedTuple):
    name: str
    split: str  # fit or test
    traffic: Replay
    config: ServerConfig
    # `THROUGHPUT`, and latencies named like `LATENCIES`.
    figures: dict[str, float]
    # The requests that they are over, in order of arrival. The others only load the server.
    judged: range | None = None
    # The log error of some figures, where repeats have shown it.
    noise: Mapping[str, float] = MappingProxyType({})
    drafts: Drafts | None = None  # if the server's own counts are known

    def simulated(self, profile: Profile) -> dict[str, float]:
        """The twin's figures, which are NaN if it serves nothing."""
        rows = slice(self.judged.start, self.judged.stop) if self.judged else slice(None)
        if self.drafts and self.drafts.gain:
            profile = profile.with_tokens_per_step(min(self.drafts.gain, 1 + profile.draft_tokens))
        timings = Timings.of(simulate(profile, self.traffic, self.config)).take(rows)
        return timings.figures(self.figures, self.traffic.requests.output_tokens[rows].sum())


class Timings(NamedTuple):
    """Of each request. A latency that is not known is NaN."""

    arrival_s: NDArray
    ttft_ms: NDArray
    tpot_ms: NDArray
    e2e_ms: NDArray

    @classmethod
    def of(cls, outcome: Outcome) -> "Timings":
        """In order of arrival."""
        order = np.argsort(outcome.requests["arrival_s"], kind="stable")
        return cls(*(outcome.requests[name][order] for name in cls._fields))

    def take(self, rows: slice) -> "Timings":
        return Timings(*(column[rows] for column in self))

    @property
    def end_s(self) -> NDArray:
        return self.arrival_s + self.e2e_ms / 1e3

    def figures(self, names: Iterable[str], output_tokens: float) -> dict[str, float]:
        """`output_tokens` are those of all the requests."""
        return {name: float(self._figure(name, output_tokens)) for name in names}

    def _figure(self, name: str, output_tokens: float) -> float:
        statistic, _, kind = name.partition("_")
        values = self.end_s if name == THROUGHPUT else getattr(self, kind)
        if not len(values := values[~np.isnan(values)]):
            return np.nan
        if name == THROUGHPUT:
            return output_tokens / (values.max() - self.arrival_s.min())
        # Interpolated and over finished requests, as in the benchmarks that it is compared with.
        return values.mean() if statistic == "mean" else np.percentile(values, int(statistic[1:]))


def just_long_enough(config: ServerConfig, traffic: Replay) -> ServerConfig:
    """The server did run, so the twin must not refuse to start over a length that never came."""
    return replace(config, max_model_len=max(2, traffic.longest_request_tokens))


def known(figures: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if 0 < value < np.inf}


def with_held_out(observations: Sequence[Observation]) -> list[Observation]:
    """Every third is a test, but not the first or last, which hold the ends of the range."""
    count = len(observations)
    tests = range(1, count - 1, 3) if count >= _LEAST_FOR_A_TEST else ()
    return [o._replace(split="test") if n in tests else o for n, o in enumerate(observations)]
