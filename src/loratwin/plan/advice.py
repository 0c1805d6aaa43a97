"""The change to some servers that helps most: other flags if any will do, and else more replicas.

A change is a set of flags. All that may help are made at once, and then each is undone if the
target holds without it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.profile.versions import has_priorities
from loratwin.core.search.bisection import lowest_count
from loratwin.core.twin.routers import LeastLoaded, Scorers, router
from loratwin.plan.fleet import Fleet, Route, most_replicas
from loratwin.plan.sizing import Problem, most_slots_that_start, surely_starts, tune_slots
from loratwin.plan.stored import Change
from loratwin.plan.trial import Probe
from loratwin.plan.verdict import Verdict

Flags = dict[str, Any]  # by their names in vLLM's options
# A change that does not mend a miss is named only if it cuts the worst ratio to this share.
_WORTHWHILE = 0.9
_REPLICAS_TIMES, _REPLICAS_MORE = 16, 16
# Far too few slots are all about as bad, so the walk also starts from these shares of the most.
_SLOT_SHARES = (0.25, 0.5, 1)
_SEQUENCES, _TOKEN_BUDGETS = (256, 1024), (2048, 8192)
_MOST_ROUNDS = 4
_IN_CONFIG = {
    "max_loras": "slots",
    "max_cpu_loras": "cpu_slots",
    "max_lora_rank": "max_rank",
    "max_model_len": "max_model_len",
}
_IN_PROFILE = ("max_num_seqs", "max_num_batched_tokens", "max_model_len")


class Adviser:
    def __init__(
        self,
        problem: Problem,
        verdict: Verdict,
        spare: int,
        with_settings: Callable[[dict[str, Any]], Profile],
    ) -> None:
        self._problem, self._verdict, self._spare = problem, verdict, spare
        self._profile_with = cache(lambda *pairs: with_settings(dict(pairs)))
        self._trial = cache(lambda group: problem.trial(group, verdict.loaded))
        self._worst = verdict.worst
        self._route = verdict.fleet[self._worst.number]
        self._probes: list[Probe] = [self._worst.probe] * bool(self._worst.stretches)
        self._probes.append(self._trial(self._worst.route.group).busiest)
        self._ratios: dict[tuple, dict[Probe, float]] = {}

    def best_change(self, must_change: bool) -> Change | None:
        """What is promised here has been replayed on the whole log."""
        helpful = None
        for may_add in (False, True)[: 1 + bool(must_change and self._route.servers.router)]:
            for _ in range(_MOST_ROUNDS):
                flags = self._with_replicas() if may_add else self._best_flags(must_change)
                ratio = self._ratio(flags)
                is_mended = must_change and ratio <= 1
                if not (is_mended or ratio < _WORTHWHILE * self._ratio({})):
                    break
                flags = self._pruned(flags, 1 if is_mended else 1.05 * ratio)
                change, after = self._tried(flags)
                before_ratio, after_ratio = map(self._own_ratio, (self._verdict, after))
                if flags and (after.holds if must_change else after_ratio < before_ratio):
                    return change if after.holds else None
                if flags and after_ratio < _WORTHWHILE * before_ratio:
                    helpful = helpful or change
                if not is_mended or after.worst.number != self._worst.number:
                    break
                self._probes.append(after.worst.probe)
        return helpful

    def _best_flags(self, must_change: bool) -> Flags:
        problem, (group, servers, *_) = self._problem, self._route
        config, engine, demand = servers.config, servers.profile.engine, problem.demand
        flags: Flags = {}
        if demand.max_rank(group) < (config.max_rank or 0):
            flags["max_lora_rank"] = demand.max_rank(group)
        held = min(len(demand.adapters(group)), config.cpu_slots or len(group))
        if (cpu_slots := problem.cpu_slots(group)) > held or (
            problem.host_gib and cpu_slots < held
        ):
            flags["max_cpu_loras"] = cpu_slots
        if demand.log.requests.prefixes is not None and not engine.prefix_caching:
            flags["enable_prefix_caching"] = True
        longest = demand.log.longest_tokens
        if longest > (config.max_model_len or engine.max_model_len):
            flags["max_model_len"] = 1 << (longest - 1).bit_length()
        others: list[Flags] = [
            {"max_num_seqs": count}
            for count in _SEQUENCES
            if engine.max_sequences < count <= engine.max_batched_tokens
        ]
        others += [
            {"max_num_batched_tokens": tokens}
            for tokens in _TOKEN_BUDGETS
            if engine.max_batched_tokens != tokens >= engine.max_sequences
        ]
        has_tiers = problem.targets.has_priorities(group) and has_priorities(engine.vllm_version)
        if must_change and has_tiers and not config.by_priority:
            others.append({"scheduling_policy": "priority"})
        if servers.replicas > 1:
            others += [
                {"router": r.text} for r in (Scorers(), LeastLoaded()) if r != servers.router
            ]
        if must_change:  # the last resort, since it refuses tomorrow's longer requests
            others += [{"max_model_len": length} for length in problem.model_lengths()[1:][-1:]]
        best = self._with_slots(flags)
        for other in others:
            if not (must_change and self._ratio(best) <= 1):
                tuned = self._with_slots(best | other) if must_change else best | other
                best = min(best, tuned, key=self._ratio)
        return best

    def _with_replicas(self) -> Flags:
        servers, flags = self._route.servers, self._best_flags(must_change=True)
        tuned = cache(lambda replicas: self._with_slots(flags | {"replicas": replicas}))
        most = _REPLICAS_TIMES * servers.replicas + _REPLICAS_MORE
        most = min(most, most_replicas(len(self._problem.demand.log.names)))
        least = servers.replicas + 1
        guess = max(least, self._problem.demand.lower_bound(self._verdict.loaded.load))
        replicas = lowest_count(lambda count: self._ratio(tuned(count)) <= 1, least, guess, most)
        return tuned(replicas) if replicas else {}

    def _with_slots(self, flags: Flags) -> Flags:
        if (route := self._changed(self._route, flags | {"max_loras": 1})) is None:
            return flags
        profile, config, *_ = route.servers
        starting = most_slots_that_start(profile, config.max_rank or 1, config.max_model_len)
        if (most := min(starting, self._problem.cpu_slots(route.group))) < 1:
            return flags
        now = flags.get("max_loras", self._route.servers.config.slots)
        starts = [min(now, most), *(max(1, round(most * share)) for share in _SLOT_SHARES)]
        ratio = lambda slots: self._ratio(flags | {"max_loras": slots})  # noqa: E731
        if ratio(starts[0]) <= 1:
            del starts[1:]
        return flags | {"max_loras": tune_slots(ratio, min(starts, key=ratio), most, 0)}

    def _pruned(self, flags: Flags, enough_ratio: float) -> Flags:
        for name in reversed(list(flags)):
            fewer = {other: value for other, value in flags.items() if other != name}
            flags = fewer if self._ratio(fewer) <= enough_ratio else flags
        cpu_slots = self._route.servers.config.cpu_slots
        if cpu_slots and flags.get("max_loras", 0) > cpu_slots:  # or vLLM would not start
            flags.setdefault("max_cpu_loras", flags["max_loras"])
        return flags

    def _ratio(self, flags: Flags) -> float:
        """Of the worst route on the probes, if it had these flags."""
        if (route := self._changed(self._route, flags)) is None:
            return float("inf")
        if self._worst.is_after_loss:
            pairs = zip(self._route.after_losses, route.after_losses, strict=True)
            route = next(after for before, after in pairs if before is self._worst.route)
        known = self._ratios.setdefault(tuple(sorted(flags.items())), {})
        for probe in set(self._probes) - known.keys():
            known[probe] = self._trial(route.group).ratio(route.servers, probe)
        return max(known.values())

    def _changed(self, route: Route, flags: Flags) -> Route | None:
        """None if those flags cannot be given, or would not surely start and take every request."""
        problem, servers, profile = self._problem, route.servers, None
        with suppress(InputError):
            pairs = [(name, flags[name]) for name in _IN_PROFILE if name in flags]
            profile = self._profile_with(*pairs) if pairs else servers.profile
        if profile is None:
            return None
        changes = {key: flags[name] for name, key in _IN_CONFIG.items() if name in flags}
        changes |= {"by_priority": True} if "scheduling_policy" in flags else {}
        if cpu_slots := changes.get("cpu_slots", servers.config.cpu_slots):
            changes["cpu_slots"] = max(cpu_slots, changes.get("slots", servers.config.slots))
        servers = servers.with_config(**changes)._replace(
            profile=profile.with_prefix_caching(flags.get("enable_prefix_caching")),
            replicas=flags.get("replicas", servers.replicas),
            router=router(flags["router"]) if "router" in flags else servers.router,
        )
        config, adapters = servers.config, len(problem.demand.adapters(route.group))
        length, rank = config.max_model_len or profile.engine.max_model_len, config.max_rank or 1
        held = min(adapters, config.cpu_slots or adapters)
        is_tighter = changes.keys() - {"cpu_slots", "by_priority"} or pairs
        if (
            (is_tighter and not surely_starts(profile, config.slots, rank, length))
            or length < problem.demand.longest_tokens(route.group)
            or (adapters and rank < problem.demand.max_rank(route.group))
            or (problem.host_gib and held > problem.cpu_slots(route.group))
        ):
            return None
        after_losses = tuple(Route(each.group, servers) for each in route.after_losses)
        changed = route._replace(servers=servers, after_losses=after_losses)
        return changed.surviving(self._spare) if servers.router else changed

    def _tried(self, flags: Flags) -> tuple[Change, Verdict]:
        """On every server of a placement that misses, if that mends it, and else on the worst."""
        fleet, number = self._verdict.fleet, self._worst.number
        changed = [self._changed(route, flags) for route in fleet]
        everywhere: Fleet = list(filter(None, changed))
        after, server = Verdict(self._problem, everywhere), None
        if len(fleet) > 1 and (self._verdict.holds or None in changed or not after.holds):
            one = [*fleet[:number], changed[number] or fleet[number], *fleet[number + 1 :]]
            after, server = Verdict(self._problem, one), number
        words = (f"--{name.replace('_', '-')} {value}" for name, value in sorted(flags.items()))
        flag = " ".join(words).replace(" True", "")
        figures = after.runs[0].latencies.model_dump()
        return Change(flag=flag, server=server, meets_target=after.holds, **figures), after

    def _own_ratio(self, verdict: Verdict) -> float:
        return max(case.slo_ratio for case in verdict.cases if case.number == self._worst.number)
