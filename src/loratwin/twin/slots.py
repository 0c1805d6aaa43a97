"""Adapters in GPU slots, in CPU memory and on disk.

Both caches are LRUs touched at every step, so the victim is the adapter that has been idle longest.
Each cache keeps its idle adapters in a ring, whose anchor is a spare record after the real ones.
"""

from loratwin.compiled import inlined
from loratwin.twin import queue
from loratwin.twin.state import BASE, Engine

GPU, CPU, DISK = 0, 1, 2
ANCHORS = 2


@inlined
def hold(engine: Engine, number: int) -> None:
    """A request of this adapter starts to run."""
    adapter = engine.adapters[number]
    adapter.running += 1
    if adapter.running > 1 or number == BASE:
        return
    engine.scheduler.active_adapters += 1
    queue.change_side(engine, number)
    if adapter.tier == GPU:
        _unlink(engine, number)
        engine.step.departures -= adapter.idle_after_step == engine.step.number - 1
    else:
        _load(engine, number)


@inlined
def let_go(engine: Engine, number: int, last_step: int) -> None:
    """A request of this adapter stops running, having been in the batch until `last_step`."""
    adapter = engine.adapters[number]
    adapter.running -= 1
    if adapter.running > 0 or number == BASE:
        return
    engine.scheduler.active_adapters -= 1
    queue.change_side(engine, number)
    adapter.idle_after_step = last_step
    engine.step.departures += 1
    _append_idle(engine, number, GPU)


@inlined
def _load(engine: Engine, number: int) -> None:
    adapter, scheduler, step = engine.adapters[number], engine.scheduler, engine.step
    if adapter.tier == CPU:
        _unlink(engine, number)
    else:
        scheduler.adapters_on_cpu += 1
        step.load_s += adapter.disk_load_s
        engine.totals.disk_loads += 1
    adapter.tier = GPU
    adapter.cpu_loads += 1
    step.load_s += adapter.cpu_load_s
    step.misses += 1
    if scheduler.adapters_on_gpu < engine.limits.slots:
        scheduler.adapters_on_gpu += 1
    else:
        _append_idle(engine, _take_longest_idle(engine, GPU), CPU)
    if scheduler.adapters_on_cpu > engine.limits.cpu_slots:
        scheduler.adapters_on_cpu -= 1
        engine.adapters[_take_longest_idle(engine, CPU)].tier = DISK


@inlined
def _anchor(engine: Engine, tier: int) -> int:
    return len(engine.adapters) - ANCHORS + tier


@inlined
def _take_longest_idle(engine: Engine, tier: int) -> int:
    number = engine.adapters[_anchor(engine, tier)].newer
    _unlink(engine, number)
    return number


@inlined
def _append_idle(engine: Engine, number: int, tier: int) -> None:
    adapters, anchor = engine.adapters, _anchor(engine, tier)
    adapter = adapters[number]
    adapter.tier, adapter.older, adapter.newer = tier, adapters[anchor].older, anchor
    adapters[adapter.older].newer = number
    adapters[anchor].older = number


@inlined
def _unlink(engine: Engine, number: int) -> None:
    adapter = engine.adapters[number]
    engine.adapters[adapter.older].newer = adapter.newer
    engine.adapters[adapter.newer].older = adapter.older
