"""Reads the compiled twin's state after each step."""

from typing import NamedTuple

from loratwin.core.twin.simulation import start_run


class TracedStep(NamedTuple):
    tokens: dict  # by request number
    preemptions: int
    free_blocks: int
    hit_tokens: dict  # by request number, of those admitted with a hit


def running_indices(replica):
    if replica.limits["groups"]:
        return replica.running["request"][: replica.scheduler["running"]].tolist()
    index, indices = replica.scheduler["newest_running"], []
    while index:
        indices.append(index)
        index = replica.requests[index]["older"]
    return indices[::-1]


def running_requests(replica):
    return [replica.requests[index] for index in running_indices(replica)]


def computed_tokens(replica, request):
    if replica.limits["groups"]:
        numbers = [each["number"] for each in running_requests(replica)]
        return int(replica.running["computed"][numbers.index(request["number"])])
    prefilling = replica.scheduler["prefilling"]
    if prefilling and replica.requests[prefilling]["number"] == request["number"]:
        return int(request["computed"])
    steps_left = max(0, request["last_step"] - replica.step["number"])
    return int(request["prompt_tokens"] + request["output_tokens"] - 1 - steps_left)


def blocks_shared_twice(replica):
    """By how many blocks sharing lowers what the running requests hold."""
    if not replica.limits["prefix_caching"]:
        return 0
    seen, blocks = set(), 0
    for index in running_indices(replica):
        number = replica.request_prefixes[index]["segment"]
        while number:
            segment = replica.segments[number]
            blocks += (number in seen) * int(segment["end"] - segment["start"])
            seen.add(number)
            number = segment["parent"]
    return blocks


def paused_replicas(profile, traffic, server):
    run, step = start_run(profile, traffic, server), 1
    while run.advance(pause_step=step):
        yield run.replica()
        step += 1


def traced_steps(profile, traffic, server):
    """Each step, with the tokens that every running request has computed after it."""
    before = {}
    for replica in paused_replicas(profile, traffic, server):
        now, hits = {}, {}
        for index in running_indices(replica):
            number = int(replica.requests[index]["number"])
            now[number] = computed_tokens(replica, replica.requests[index])
            if number not in before and replica.limits["prefix_caching"]:
                hits[number] = int(replica.request_prefixes[index]["hit_tokens"])
        tokens = {n: now[n] - before.get(n, hits.get(n, 0)) for n in now if now[n] != before.get(n)}
        hits = {number: count for number, count in hits.items() if count}
        free_blocks = int(replica.kv_cache["free_blocks"])
        yield TracedStep(tokens, int(replica.step["preempted"]), free_blocks, hits), now
        before = now


def trace(profile, traffic, server):
    return [step for step, _ in traced_steps(profile, traffic, server)]
