"""The steps from one plan to the next, followed by a model of a cluster."""

import numpy as np
import pytest
from support.toy import LLAMA

from loratwin import load_profile, make_plan
from loratwin.paper.studies.logs import Mix
from loratwin.plan.rollout import rollout_of

PROFILE = load_profile(LLAMA)


@pytest.fixture(scope="module")
def placed():
    """Makes a plan from a list of adapters for each server."""
    plan = make_plan(PROFILE, Mix(2, 1).log(PROFILE, 60))

    def of(*servers):
        names = [name for own in servers for name in own]
        gpus = [
            plan.gpus[0].model_copy(
                update={"adapters": tuple(own), "weights": [1 / names.count(n) for n in own]}
            )
            for own in map(sorted, servers)
        ]
        adapters = [plan.adapters[0].model_copy(update={"name": n}) for n in sorted(set(names))]
        return plan.model_copy(update={"gpus": gpus, "adapters": adapters})

    return of


def routes_of(plan):
    return {(name, n, False) for n, gpu in enumerate(plan.gpus) for name in gpu.adapters}


def followed(earlier, plan):
    """Checks every moment of the rollout, and returns it."""
    rollout = rollout_of(earlier, PROFILE, plan, PROFILE)
    wanted = {a.name for a in earlier.adapters} & {a.name for a in plan.adapters}
    running = {(n, False): set(gpu.adapters) for n, gpu in enumerate(earlier.gpus)}
    routes, most = routes_of(earlier), len(running)

    def assert_served():
        assert wanted <= {name for name, *_ in routes}
        assert all(n in running.get(tuple(node), ()) for n, *node in routes if n in wanted)

    for step in rollout.steps:
        node = step.server, step.is_stand_in
        if step.action == "route":
            detours = {(d.adapter, d.server, d.is_stand_in) for d in step.detours}
            routes = detours | {r for r in routes_of(plan) if r[0] not in {d[0] for d in detours}}
        else:
            assert (node in running) == (step.action != "start")
            most = max(most, len(running) + (step.action in ("start", "replace")))
            if step.action in ("stop", "restart"):
                del running[node]
                assert_served()
            if step.action != "stop":
                running[node] = set(plan.gpus[step.server].adapters)
        assert_served()
    assert running == {(n, False): set(gpu.adapters) for n, gpu in enumerate(plan.gpus)}
    assert {r for r in routes if r[0] in wanted} == {r for r in routes_of(plan) if r[0] in wanted}
    assert rollout.spare_gpus == max(0, most - max(len(earlier.gpus), len(plan.gpus)))
    return rollout


@pytest.mark.parametrize(
    ("before", "after", "restarted", "spare"),
    [
        ("ab c", "ab c", (), 0),
        ("ab c", "ab c d", (), 0),
        ("ab c", "ab cd", (1,), 1),
        ("ab c", "abd c e", (0,), 0),  # the added server's GPU serves as the spare one
        ("ab c abc", "abd c abcd", (0, 2), 0),  # a standby does
        ("ab cd", "ac bd", (0, 1), 2),  # they wait for each other, so one gets a stand-in
        ("a b c", "a bc", (1,), 1),
    ],
)
def test_restarts_and_spare_gpus(placed, before, after, restarted, spare):
    rollout = followed(placed(*before.split()), placed(*after.split()))
    assert (rollout.restarted_servers, rollout.spare_gpus) == (restarted, spare)
    assert bool(rollout.steps) == (before != after)


def test_no_adapter_is_ever_without_a_server_whatever_moves(placed):
    draw, stand_ins = np.random.default_rng(0), 0

    def random_plan():
        sizes = draw.integers(1, 5, draw.integers(1, 6))
        return placed(*(draw.choice(list("abcdefghij"), n, False).tolist() for n in sizes))

    for _ in range(300):
        stand_ins += any(step.is_stand_in for step in followed(random_plan(), random_plan()).steps)
    assert stand_ins > 10


def test_another_vllm_restarts_every_server(placed):
    plan, newer = placed("ab", "c"), PROFILE.with_changes(engine={"vllm_version": "0.32.0"})
    assert rollout_of(plan, PROFILE, plan, newer).restarted_servers == (0, 1)
