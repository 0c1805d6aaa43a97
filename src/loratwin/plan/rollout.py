"""The steps from an earlier plan's servers to a new plan's, in which no adapter lacks a server.

A server may go down once each of its adapters has another. Failing that, its successor starts
beside it, on a spare GPU. If servers would wait for each other, one gets a stand-in.
"""

from loratwin.core.profile import Profile
from loratwin.plan.serve_flags import adapter_paths, server_flags
from loratwin.plan.stored import Action, Detour, Plan, Rollout, Step

_Node = tuple[int, bool]  # a server's number, and whether this is its stand-in
_Routes = dict[str, dict[_Node, float]]


def rollout_of(earlier: Plan, its_profile: Profile, plan: Plan, profile: Profile) -> Rollout:
    before, after = _lines(earlier, its_profile), _lines(plan, profile)
    # Pods of an earlier format differ in more than their flags.
    restarting = tuple(
        number
        for number, (old, new) in enumerate(zip(before, after, strict=False))
        if old != new or earlier.format_version < 3
    )
    if plan.layout == "pool":
        counts = plan.servers_by_period
        spare = int(bool(restarting) and min(counts) == 1)  # a lone replica cannot go down
        action: Action = "replace" if spare else "restart" if restarting else "resize"
        steps = [Step(action=action)] * bool(restarting or counts != earlier.servers_by_period)
    else:
        change = _Change(earlier, plan, restarting)
        steps, spare = change.steps(), change.most_servers - max(len(before), len(after))
    spare_gpus = max(0, spare) * plan.gpus_per_server
    return Rollout(restarted_servers=restarting, spare_gpus=spare_gpus, steps=tuple(steps))


def _lines(plan: Plan, profile: Profile) -> list[tuple]:
    """All that a server is started with."""
    paths = adapter_paths(plan)
    ranks = {each.name: each.rank for each in plan.adapters}
    same = (plan.model, profile.device, profile.engine.vllm_version)
    return [
        (*same, server_flags(gpu, profile, paths), [ranks[name] for name in gpu.adapters])
        for gpu in plan.gpus
    ]


class _Change:
    def __init__(self, earlier: Plan, plan: Plan, restarting: tuple[int, ...]) -> None:
        self._new = dict(enumerate(gpu.weight_of for gpu in plan.gpus))
        self._final = _by_adapter({(n, False): own for n, own in self._new.items()})
        self._running = {
            (number, False): {name: w for name, w in gpu.weight_of.items() if name in self._final}
            for number, gpu in enumerate(earlier.gpus)
        }
        self._routes, self._steps = _by_adapter(self._running), list[Step]()
        counts = sorted(map(len, (earlier.gpus, plan.gpus)))
        self._pending = {*restarting, *range(*counts)}
        self.most_servers = len(self._running)
        for number in self._new.keys() - self._pending:
            self._running[number, False] = self._new[number]

    def steps(self) -> list[Step]:
        while self._pending:
            if not (self._renews_one() or self._starts_one()):
                self._start_stand_in()
        if self._routes != self._final:
            self._steps.append(Step(action="route"))
        return self._steps

    def _renews_one(self) -> bool:
        """Those that give up nothing go first, so that one change of routes serves many moves."""
        holders = _by_adapter(self._running)
        running = [n for n in sorted(self._pending) if (n, False) in self._running]
        for number in sorted(running, key=lambda number: bool(self._leaving(number))):
            node, new = (number, False), self._new.get(number)
            only_here = {name for name in self._running[node] if len(holders[name]) == 1}
            if only_here & self._leaving(number):
                continue
            self._route_around(node, self._leaving(number) if only_here else {*self._running[node]})
            self._do("stop" if new is None else "replace" if only_here else "restart", node, new)
            if (stand_in := (number, True)) in self._running:
                self._route_around(stand_in, {*self._running[stand_in]})
                self._do("stop", stand_in, None)
            return True
        return False

    def _starts_one(self) -> bool:
        added = [n for n in sorted(self._pending) if (n, False) not in self._running]
        for number in added[:1]:
            self._do("start", (number, False), self._new[number])
        return bool(added)

    def _start_stand_in(self) -> None:
        """A copy of a server to be, which takes adapters from those that wait for it."""
        holders = _by_adapter(self._running)
        stuck = (name for n in sorted(self._pending) for name in sorted(self._leaving(n)))
        number, _ = min(self._final[next(name for name in stuck if len(holders[name]) == 1)])
        self._do("start", (number, True), self._new[number])

    def _leaving(self, number: int) -> set[str]:
        return self._running[number, False].keys() - self._new.get(number, {}).keys()

    def _do(self, action: Action, node: _Node, serving: dict[str, float] | None) -> None:
        self._steps.append(Step(action=action, server=node[0], is_stand_in=node[1]))
        servers = len(self._running) + (action in ("start", "replace"))
        self.most_servers = max(self.most_servers, servers)
        self._running.pop(node, None)
        self._running |= {} if serving is None else {node: serving}
        if not node[1]:
            self._pending.remove(node[0])

    def _route_around(self, node: _Node, names: set[str]) -> None:
        """Every adapter goes to its final servers if they all have it, and else to any that do."""
        if not any(node in self._routes.get(name, ()) for name in names):
            return
        self._routes = _by_adapter(self._running)
        for name, holders in self._routes.items():
            if name in names:
                del holders[node]
            if self._final[name].keys() <= holders.keys():
                self._routes[name] = self._final[name]
        detours = tuple(
            Detour(adapter=name, server=number, is_stand_in=is_stand_in, weight=weight)
            for name, holders in sorted(self._routes.items())
            if holders != self._final[name]
            for (number, is_stand_in), weight in holders.items()
        )
        self._steps.append(Step(action="route", detours=detours))


def _by_adapter(servers: dict[_Node, dict[str, float]]) -> _Routes:
    routes: _Routes = {}
    for node, weights in servers.items():
        for name, weight in weights.items():
            routes.setdefault(name, {})[node] = weight
    return routes
