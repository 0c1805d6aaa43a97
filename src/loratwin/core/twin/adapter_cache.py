"""Adapters in GPU slots, in CPU memory and on disk.

Both caches are LRUs touched at every step, so the victim is the adapter that has been idle longest.
"""

from loratwin.core.compiled import inlined
from loratwin.core.twin import hooks, idle_adapters, waiting_queue
from loratwin.core.twin.idle_adapters import CPU, DISK, GPU
from loratwin.core.twin.state import BASE, Replica


@inlined
def acquire(replica: Replica, number: int, wanted_since_s: float) -> None:
    """A request of this adapter starts to run."""
    adapter, step = replica.adapters[number], replica.step
    adapter.running += 1
    if adapter.running > 1 or number == BASE:
        return
    replica.scheduler.active_adapters += 1
    waiting_queue.change_side(replica, number)
    is_on_gpu = adapter.tier == GPU
    hooks.count_adapter_blocks(replica, number, 1, -1 * is_on_gpu)
    if is_on_gpu:
        idle_adapters.unlink(replica, number)
        step.departures -= adapter.idle_after_step == step.last_completed
    else:
        load_s = _load(replica, number)
        step.load_s += hooks.load_stall_s(replica, number, load_s, wanted_since_s)


@inlined
def release(replica: Replica, number: int, last_step: int) -> None:
    """A request of this adapter stops running, having been in the batch until `last_step`."""
    adapter = replica.adapters[number]
    adapter.running -= 1
    if adapter.running > 0 or number == BASE:
        return
    replica.scheduler.active_adapters -= 1
    waiting_queue.change_side(replica, number)
    hooks.count_adapter_blocks(replica, number, -1, 1)
    adapter.idle_after_step = last_step
    # One that kept its slot for a step after its last is older than the batch, and goes first.
    replica.step.departures += last_step == replica.step.last_completed
    idle_adapters.append(replica, number, GPU)


@inlined
def _load(replica: Replica, number: int) -> float:
    adapter, scheduler = replica.adapters[number], replica.scheduler
    load_s = adapter.cpu_load_s
    if adapter.tier == CPU:
        idle_adapters.unlink(replica, number)
    else:
        scheduler.adapters_on_cpu += 1
        load_s += adapter.disk_load_s
        replica.totals.disk_loads += 1
    adapter.tier = GPU
    adapter.cpu_loads += 1
    replica.step.misses += 1
    scheduler.adapters_on_gpu += 1
    if scheduler.adapters_on_gpu > replica.limits.slots:
        evicted = hooks.adapter_to_evict(replica, GPU)
        idle_adapters.move_to_cpu(replica, evicted)
        hooks.count_adapter_blocks(replica, evicted, 0, -1)
    if scheduler.adapters_on_cpu > replica.limits.cpu_slots:
        dropped = hooks.adapter_to_evict(replica, CPU)
        idle_adapters.unlink(replica, dropped)
        replica.adapters[dropped].tier = DISK
        scheduler.adapters_on_cpu -= 1
    return load_s
