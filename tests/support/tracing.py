"""Reads the compiled engine's state after each step."""

from typing import NamedTuple

from loratwin.twin.simulation import start_run


class TracedStep(NamedTuple):
    tokens: dict  # by request number
    preemptions: int
    free_blocks: int


def running_requests(engine):
    index, requests = engine.scheduler["newest_running"], []
    while index:
        requests.append(engine.requests[index])
        index = engine.requests[index]["older"]
    return requests[::-1]


def computed_tokens(engine, request):
    prefilling = engine.scheduler["prefilling"]
    if prefilling and engine.requests[prefilling]["number"] == request["number"]:
        return int(request["computed"])
    steps_left = max(0, request["last_step"] - engine.step["number"])
    return int(request["prompt_tokens"] + request["output_tokens"] - 1 - steps_left)


def paused_engines(profile, traffic, server):
    run, step = start_run(profile, traffic, server), 1
    while run.advance(pause_step=step):
        yield run.engine
        step += 1


def trace(profile, traffic, server):
    before, steps = {}, []
    for engine in paused_engines(profile, traffic, server):
        now = {int(r["number"]): computed_tokens(engine, r) for r in running_requests(engine)}
        tokens = {n: now[n] - before.get(n, 0) for n in now if now[n] != before.get(n)}
        free_blocks = int(engine.scheduler["free_blocks"])
        steps.append(TracedStep(tokens, int(engine.step["preempted"]), free_blocks))
        before = now
    return steps
