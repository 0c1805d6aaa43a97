"""Admission and eviction by a user's own function, which is compiled apart from the twin."""

from collections.abc import Callable
from typing import Any

from loratwin.core.compiled import call_at, callback, inlined
from loratwin.core.errors import InputError
from loratwin.core.profile import Profile
from loratwin.core.twin.idle_adapters import GPU
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.state import CANDIDATE, Replica
from loratwin.core.workload import BASE_MODEL, Traffic


class AdmissionPolicy(Mechanism):
    name = "admission_policy"
    decides = "the order of admission"

    function: Callable[[Any], float]

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        replica.options[self.name] = _address(self.function)
        replica.adapter_options["rank"][1:] = traffic.ranks


class EvictionPolicy(AdmissionPolicy):
    name = "eviction_policy"
    decides = "eviction"

    def configure(self, replica: Replica, profile: Profile, traffic: Traffic) -> None:
        super().configure(replica, profile, traffic)
        replica.options["pins_batch"] = True


def admission_policy(function: Callable[[Any], float]) -> Mechanism:
    """`function` gives a request its priority as it joins the queue. The lowest goes first."""
    return AdmissionPolicy(function=function)


def eviction_policy(function: Callable[[Any], float]) -> Mechanism:
    """`function` gives the worth of each idle adapter of a full cache. The lowest is evicted."""
    return EvictionPolicy(function=function)


def _address(function: Callable[[Any], float]) -> int:
    try:
        return callback(function, CANDIDATE).address
    except ValueError as reason:
        raise InputError(
            f"The policy {function.__name__} does not compile ({reason}). It must return a number, "
            f"and may use arithmetic and these attributes: {', '.join(CANDIDATE.names or ())}."
        ) from None


@inlined
def of_request(replica: Replica, index: int) -> float:
    request, told = replica.requests[index], replica.candidate
    _tell(replica, request.adapter)
    told.prompt_tokens, told.output_tokens = request.prompt_tokens, request.output_tokens
    told.now_s, told.generated = request.arrival_s, request.generated
    return call_at(replica.options.admission_policy, told)


@inlined
def of_adapter(replica: Replica, number: int) -> float:
    told = replica.candidate
    _tell(replica, number)
    told.now_s, told.prompt_tokens, told.output_tokens, told.generated = replica.step.end_s, 0, 0, 0
    return call_at(replica.options.eviction_policy, told)


@inlined
def _tell(replica: Replica, number: int) -> None:
    told, adapter, own = (
        replica.candidate,
        replica.adapters[number],
        replica.adapter_options[number],
    )
    told.adapter, told.rank, told.is_on_gpu = number + BASE_MODEL, own.rank, adapter.tier == GPU
    told.arrived, told.waiting, told.running = adapter.arrived, adapter.waiting, adapter.running
    told.idle_steps = (replica.step.number - adapter.idle_after_step) * (adapter.running == 0)
    told.resident_steps = replica.step.number - own.loaded_at_step
