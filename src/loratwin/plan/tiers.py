"""Which target each adapter has: that of its tier, or else the general one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loratwin.core.errors import InputError
from loratwin.core.search.slo import Slo
from loratwin.core.traces.log import TrafficLog
from loratwin.core.traces.names import some_of
from loratwin.core.traces.tiers import tier_name
from loratwin.core.units import parse_ms
from loratwin.plan.shares import Group
from loratwin.plan.stretches import Finished

MOST_TIERS, _MOST_NAMED = 16, 3
_KEYS = {"ttft-p99": "ttft_ms", "tpot": "tpot_ms"}
_EXAMPLE = "paid:ttft-p99=1s,tpot=25ms"


def parse_tiers(texts: Sequence[str], general: Slo) -> dict[str, Slo]:
    """What a tier leaves out is as in the general target."""
    tiers: dict[str, Slo] = {}
    for text in texts:
        name, _, settings = text.rpartition(":")
        pairs = [each.partition("=") for each in settings.split(",")]
        keys = [_KEYS.get(key.strip().lower().replace("_", "-"), "") for key, _, _ in pairs]
        if not (tier_name(name) and all(keys) and len(set(keys)) == len(keys)):
            raise InputError(
                f"--tier is {text!r}. Give a name, and ttft-p99, tpot or both, as in {_EXAMPLE}."
            )
        if tier_name(name) in tiers:
            raise InputError(f"--tier has {name!r} twice. Give it one target, as in {_EXAMPLE}.")
        values_ms = [parse_ms(f"--tier {name}'s {key}", value) for key, _, value in pairs]
        tiers[tier_name(name)] = replace(general, **dict(zip(keys, values_ms, strict=True)))  # type: ignore[arg-type]
    return tiers


class Targets(NamedTuple):
    """Tier 0 has the general target."""

    names: tuple[str, ...]
    slos: tuple[Slo, ...]
    tier_of: NDArray  # the base model's, and then each adapter's
    whole_log_rule: bool = False  # and none for each adapter

    @classmethod
    def of(
        cls, log: TrafficLog, general: Slo, tiers: Mapping[str, Slo], whole_log_rule: bool = False
    ) -> "Targets":
        slos = {tier_name(n): replace(s, headroom=general.headroom) for n, s in tiers.items()}
        labels = [log.tiers.get(name, frozenset()) for name in ("", *log.names)]
        _require_known(slos, frozenset().union(*labels))
        every, numbers = (general, *slos.values()), {name: n for n, name in enumerate(slos, 1)}
        tier_of = [
            _strictest({numbers.get(each, 0) for each in own} or {0}, every, name)
            for name, own in zip(("the base model", *log.names), labels, strict=True)
        ]
        rest = {own for own, tier in zip(labels[1:], tier_of[1:], strict=True) if not tier and own}
        names = sorted(frozenset().union(*rest).difference(slos))  # a typing mistake shows here
        name = ", ".join(names) if 0 < len(names) <= _MOST_NAMED else "others"
        return cls((name, *slos), every, np.array(tier_of, np.int8), whole_log_rule)

    @property
    def priorities(self) -> NDArray:
        """Of each tier, the lowest first. The base model's is 0, which is vLLM's default."""
        places = np.unique([slo.ttft_ms for slo in self.slos], return_inverse=True)[1]
        return places - places[self.tier_of[0]]

    def in_group(self, group: Group) -> dict[int, Group]:
        if len(self.slos) == 1:
            return {0: group}
        tiers = self.tier_of[[share.adapter + 1 for share in group]].tolist()
        return {
            tier: tuple(share for share, own in zip(group, tiers, strict=True) if own == tier)
            for tier in sorted(set(tiers))
        }

    def has_priorities(self, group: Group) -> bool:
        return len(set(self.priorities[list(self.in_group(group))])) > 1

    def apart(self, finished: Finished) -> Iterator[tuple[int, Slo, Finished]]:
        """Each tier that has some of these requests."""
        if len(self.slos) == 1:
            yield 0, self.slos[0], finished
            return
        tiers = self.tier_of[finished.adapter + 1]
        for tier in np.flatnonzero(np.bincount(tiers)).tolist():
            yield tier, self.slos[tier], finished.take(tiers == tier)


def _require_known(tiers: Mapping[str, Slo], known: frozenset[str]) -> None:
    if len(tiers) > MOST_TIERS:
        raise InputError(f"There are {len(tiers)} tiers. Give at most {MOST_TIERS}.")
    for name in sorted(tiers.keys() - known):
        mend = "Add a column named tier to the log, or to the table of --adapters"
        mend = f"Give one of {some_of(sorted(known))}" if known else mend
        raise InputError(f"No adapter is in the tier {name!r}. {mend}.")


def _strictest(tiers: set[int], slos: Sequence[Slo], name: str) -> int:
    """An adapter may have changed its tier within a log."""
    first = min(tiers, key=lambda tier: (slos[tier].ttft_ms, slos[tier].tpot_ms, -tier))
    if any(slos[tier].tpot_ms < slos[first].tpot_ms for tier in tiers):
        raise InputError(
            f"The log has {name!r} in several tiers, and none is the strictest. Give it one in the "
            "table of --adapters."
        )
    return first
