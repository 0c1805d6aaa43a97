"""A real vLLM run that someone published, and the twin's figures for it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.estimate.constants import Constants, Family
from loratwin.core.estimate.profile import profile_of
from loratwin.core.estimate.server import Server
from loratwin.core.profile import Profile
from loratwin.core.twin import Outcome, ServerConfig, simulate, simulate_fleet
from loratwin.core.twin.grouped.setup import needs_groups
from loratwin.core.twin.routers import Router
from loratwin.core.workload import BASE_MODEL, Replay, Workload
from loratwin.measure.observation import THROUGHPUT, Observation, Timings, known

FIT, TEST = "fit", "test"
# A chat's turns are timed by the replies of the round before. Later rounds change little.
_CHAT_ROUNDS = 8
_ACCEPTANCE_ROUNDS = 8


class Figures(NamedTuple):
    """NaN is a figure that the source does not give."""

    tpot_ms: float = np.nan
    ttft_ms: float = np.nan
    output_tok_s: float = np.nan
    tail_ttft_ms: float = np.nan  # of an open loop


@dataclass(frozen=True, eq=False)
class PublicRun:
    run_id: str
    site: str
    split: str
    server: Server
    config: ServerConfig
    traffic: tuple[Replay | Workload, ...]  # the figures are the medians over these
    measured: Figures
    statistics: tuple[str, str, str] = ("mean", "mean", "p99")  # of TPOT, TTFT and the tail
    tail_bound: int = 0  # 1 if the real tail was over the measured one, and -1 if under it
    warm_up_requests: int = 0
    kv_tokens: int | None = None  # where it was set by hand
    replicas: int = 1
    router: Router | None = None
    chats: NDArray | None = None  # each request's chat. A turn waits for the reply before it
    baseline: "PublicRun | None" = None  # its figures are then multiples of that run's
    acceptance_from: "PublicRun | None" = None  # the run whose TPOT tells its tokens a step
    caveat: str = ""  # why it says less about the estimate than the others do

    @property
    def figure_names(self) -> tuple[str, ...]:
        tpot, ttft, tail = self.statistics
        return (f"{tpot}_tpot_ms", f"{ttft}_ttft_ms", THROUGHPUT, f"{tail}_ttft_ms")

    @property
    def family(self) -> Family:
        return "speculation" if self.server.drafting else self.server.model.kind

    def without_adapters(self) -> "PublicRun":
        plain = tuple(map(_without_adapters, self.traffic))
        return replace(self, config=ServerConfig(0), traffic=plain)

    def with_room(self, profile: Profile) -> Profile:
        """The server did start, so it had at least the KV cache that its longest request needs."""
        slots, rank = self.config.slots, self.config.max_rank or 1
        needed = profile.engine.max_model_len + 2 * profile.engine.block_tokens
        if not self.kv_tokens and profile.starts(slots, rank, needed):
            return profile
        needed = profile.tokens_to_start(needed) + profile.engine.block_tokens * needs_groups(
            profile
        )
        lacking = (self.kv_tokens or needed) + 1 - profile.memory.room_tokens(slots, rank)
        tokens = profile.memory.kv_tokens_without_slots + lacking
        return profile.with_changes(memory={"kv_tokens_without_slots": tokens})

    def estimate(self, constants: Constants) -> Profile:
        profile = self.with_room(profile_of(self.server, constants))
        if (told := self.acceptance_from) is None:
            return profile
        gain = 1.0
        for _ in range(_ACCEPTANCE_ROUNDS):
            tpot = told._against_baseline(profile.with_tokens_per_step(gain), constants).tpot_ms
            gain = float(np.clip(gain * tpot / told.measured.tpot_ms, 1, 1 + profile.draft_tokens))
        return profile.with_tokens_per_step(gain)

    def observation(self) -> Observation:
        figures = known(dict(zip(self.figure_names, self.measured, strict=True)))
        traffic = _listed(self.traffic[0])
        judged = range(self.warm_up_requests, traffic.expected_requests)
        return Observation(self.run_id, self.split, traffic, self.config, figures, judged)

    def simulate(self, constants: Constants) -> Figures:
        return self._against_baseline(self.estimate(constants), constants)

    def simulate_on(self, profile: Profile, load: float = 1.0) -> Figures:
        """Its own figures, whatever its baseline. `load` is a multiple of the real arrivals."""
        traffic = self.traffic if load == 1 else [_faster(each, load) for each in self.traffic]
        return Figures(*np.median([self._figures(profile, each) for each in traffic], axis=0))

    def _against_baseline(self, profile: Profile, constants: Constants) -> Figures:
        figures = self.simulate_on(profile)
        return (
            Figures(*np.divide(figures, self.baseline.simulate(constants)))
            if self.baseline
            else figures
        )

    def log_errors(self, simulated: Figures) -> NDArray:
        """Of simulated over measured. A tail within its bound has none."""
        errors = np.log(np.divide(simulated, self.measured))
        errors[-1] *= not errors[-1] * self.tail_bound > 0
        return errors

    def _figures(self, profile: Profile, traffic: Replay | Workload) -> Figures:
        if self.chats is not None:
            traffic = self._as_chatted(profile, _listed(traffic), self.chats)
        outcome = self._run(profile, traffic)
        timings = Timings.of(outcome).take(slice(self.warm_up_requests, None))
        if traffic.duration_s:
            tokens = outcome.output_tok_s * outcome.duration_s
        else:
            tokens = _listed(traffic).requests.output_tokens[self.warm_up_requests :].sum()
        figures = timings.figures(self.figure_names, tokens)
        return Figures(*(figures[name] for name in self.figure_names))

    def _run(self, profile: Profile, traffic: Replay | Workload) -> Outcome:
        if self.router is None:
            return simulate(profile, traffic, self.config)
        return simulate_fleet(profile, traffic, [self.config] * self.replicas, self.router)

    def _as_chatted(self, profile: Profile, due: Replay, chats: NDArray) -> Replay:
        turns = np.argsort(chats, kind="stable")
        follows = chats[turns[1:]] == chats[turns[:-1]]
        earlier, later = turns[:-1][follows], turns[1:][follows]
        sent, due_s = due, due.requests.arrival_s
        sent_s, reply_s = due_s.copy(), np.empty(len(due_s))
        for _ in range(_CHAT_ROUNDS):
            replies = Timings.of(self._run(profile, sent))
            reply_s[np.argsort(sent_s, kind="stable")] = replies.e2e_ms / 1e3
            for before, turn in zip(earlier, later, strict=True):
                sent_s[turn] = max(due_s[turn], sent_s[before] + reply_s[before])
            sent = Replay.of(due.requests._replace(arrival_s=sent_s), due.ranks)
        return sent


def _listed(traffic: Replay | Workload) -> Replay:
    return traffic if isinstance(traffic, Replay) else traffic.to_replay()


def _faster(traffic: Replay | Workload, load: float) -> Replay | Workload:
    if isinstance(traffic, Workload):
        rates_per_s = load * traffic.rates_per_s
        return Workload(rates_per_s, traffic.ranks, traffic.lengths, traffic.duration_s)
    faster = traffic.requests._replace(arrival_s=traffic.requests.arrival_s / load)
    return Replay.of(faster, traffic.ranks)


def _without_adapters(traffic: Replay | Workload) -> Replay:
    requests = _listed(traffic).requests
    plain = requests._replace(adapter=np.full_like(requests.adapter, BASE_MODEL))
    return Replay.of(plain, [], concurrency=traffic.concurrency)
