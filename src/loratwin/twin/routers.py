"""The rules by which a router in front of several replicas picks one for each request."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from loratwin.errors import InputError
from loratwin.files import Frozen, first_problem
from loratwin.twin import routing


class Router(Frozen):
    name: ClassVar[str]
    kind: ClassVar[int]
    seed: int = Field(default=0, ge=0, lt=2**63)  # for its random choices

    def weights_by_adapter(self, adapters: int, replicas: int) -> NDArray[np.float64]:
        """A column for each replica, and one row, or one for the base model and each adapter."""
        return np.ones((1, replicas))

    def rule(self) -> NDArray:
        return np.array([(self.kind, self.seed, 0, 0, 0, 0, 0)], routing.RULE)


class RoundRobin(Router):
    name, kind = "round-robin", routing.ROUND_ROBIN


class LeastLoaded(Router):
    """To the replica with the fewest open requests, as a proxy counts them."""

    name, kind = "least-loaded", routing.LEAST_LOADED


class Weights(Router):
    """At random, in proportion to a weight for each replica, or to a row of them for each adapter.

    A replica registers only the adapters that it has a weight for. With rows, `base_weights` are
    for requests without an adapter. Weights that are left out are equal.
    """

    name, kind = "weights", routing.WEIGHTS
    weights: Sequence[float] | Sequence[Sequence[float]] = ()
    base_weights: Sequence[float] = ()

    def weights_by_adapter(self, adapters: int, replicas: int) -> NDArray[np.float64]:
        equal = [1.0] * replicas
        rows: list = [self.weights or equal]
        if self.weights and isinstance(self.weights[0], Sequence):
            rows = [self.base_weights or equal, *self.weights]
        if len(rows) not in (1, adapters + 1) or any(len(row) != replicas for row in rows):
            raise InputError(
                f"weights needs {replicas} numbers, one for each replica, or {adapters} such rows, "
                "one for each adapter."
            )
        table = np.array(rows, np.float64)
        if (table < 0).any() or not table.any(axis=1).all():
            raise InputError("weights has a negative number or a row of zeros. Mend it.")
        return table


class Scorers(Router):
    """The Gateway API Inference Extension's weighted sum of scores, each from 0 to 1.

    It scores a short queue, free KV cache, the share of the prompt that it believes cached, and
    LoRA affinity. All but the third come from metrics that it polls every `refresh_ms`.
    """

    name, kind = "scorers", routing.SCORERS
    queue: float = Field(default=1, ge=0, le=1e6)
    kv_cache: float = Field(default=1, ge=0, le=1e6)
    prefix: float = Field(default=2, ge=0, le=1e6)
    lora: float = Field(default=1, ge=0, le=1e6)
    refresh_ms: float = Field(default=50, ge=0, le=1e9)

    def rule(self) -> NDArray:
        weights = (self.queue, self.kv_cache, self.prefix, self.lora)
        return np.array([(self.kind, self.seed, *weights, self.refresh_ms / 1e3)], routing.RULE)


ROUTERS: dict[str, type[Router]] = {
    kind.name: kind for kind in (RoundRobin, Weights, LeastLoaded, Scorers)
}


def router(name: str, /, **settings: object) -> Router:
    """A rule for `simulate_fleet`, by its name."""
    if name not in ROUTERS:
        raise InputError(f"Unknown router {name!r}. Give one of: {', '.join(ROUTERS)}.")
    plain = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in settings.items()}
    try:
        return ROUTERS[name].model_validate(plain)
    except ValidationError as error:
        known = ", ".join(ROUTERS[name].model_fields)
        raise InputError(f"{name}: {first_problem(error)}. Its settings are: {known}.") from None
