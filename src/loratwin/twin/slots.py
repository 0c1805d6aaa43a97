"""Adapters in GPU slots, in CPU memory and on disk.

Both caches are LRUs touched at every step, so the victim is the adapter that has been idle longest.
"""

from loratwin.compiled import inlined
from loratwin.twin import queue, rings
from loratwin.twin.mechanisms import eviction, prefetch
from loratwin.twin.rings import CPU, DISK, GPU
from loratwin.twin.state import BASE, Engine


@inlined
def hold(engine: Engine, number: int, wanted_since_s: float) -> None:
    """A request of this adapter starts to run."""
    adapter, scheduler = engine.adapters[number], engine.scheduler
    adapter.running += 1
    if adapter.running > 1 or number == BASE:
        return
    scheduler.active_adapters += 1
    scheduler.free_blocks -= adapter.pool_blocks
    queue.change_side(engine, number)
    if adapter.tier == GPU:
        rings.unlink(engine, number)
        scheduler.idle_blocks -= adapter.pool_blocks
        engine.step.departures -= adapter.idle_after_step == engine.step.last_completed
        return
    load_s = _load(engine, number)
    if engine.options.prefetches:
        load_s = prefetch.stall_s(engine, load_s, wanted_since_s)
    engine.step.load_s += load_s


@inlined
def let_go(engine: Engine, number: int, last_step: int) -> None:
    """A request of this adapter stops running, having been in the batch until `last_step`."""
    adapter, scheduler = engine.adapters[number], engine.scheduler
    adapter.running -= 1
    if adapter.running > 0 or number == BASE:
        return
    scheduler.active_adapters -= 1
    scheduler.free_blocks += adapter.pool_blocks
    scheduler.idle_blocks += adapter.pool_blocks
    queue.change_side(engine, number)
    adapter.idle_after_step = last_step
    # One that kept its slot for a step after its last is older than the batch, and goes first.
    engine.step.departures += last_step == engine.step.last_completed
    rings.append(engine, number, GPU)


@inlined
def _load(engine: Engine, number: int) -> float:
    adapter, scheduler = engine.adapters[number], engine.scheduler
    load_s = adapter.cpu_load_s
    if adapter.tier == CPU:
        rings.unlink(engine, number)
    else:
        scheduler.adapters_on_cpu += 1
        load_s += adapter.disk_load_s
        engine.totals.disk_loads += 1
    adapter.tier, adapter.loaded_at_step = GPU, engine.step.number
    adapter.cpu_loads += 1
    engine.step.misses += 1
    scheduler.adapters_on_gpu += 1
    if scheduler.adapters_on_gpu > engine.limits.slots:
        rings.move_to_cpu(engine, eviction.victim(engine, GPU))
    if scheduler.adapters_on_cpu > engine.limits.cpu_slots:
        dropped = eviction.victim(engine, CPU)
        rings.unlink(engine, dropped)
        engine.adapters[dropped].tier = DISK
        scheduler.adapters_on_cpu -= 1
    return load_s
