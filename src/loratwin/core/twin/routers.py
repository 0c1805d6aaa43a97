"""The rules by which a router in front of several replicas picks one for each request."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from loratwin.core.errors import InputError
from loratwin.core.storage.files import Frozen
from loratwin.core.twin import routing
from loratwin.core.twin.choices import choose


class Router(Frozen):
    name: ClassVar[str]
    kind: ClassVar[int]
    seed: int = Field(default=0, ge=0, lt=2**63)  # for its random choices

    def weights_by_adapter(self, adapters: int, replicas: int) -> NDArray[np.float64]:
        """A column for each replica, and one row, or one for the base model and each adapter."""
        return np.array([[1.0] * replicas])

    @property
    def text(self) -> str:
        """As `--router` takes it, with the numbers that are not the default."""
        changed = self.model_dump(exclude_defaults=True)
        settings = ",".join(f"{key}={value:.15g}" for key, value in changed.items())
        return f"{self.name}:{settings}" if settings else self.name

    def rule(self) -> NDArray:
        values = dict(self) | {"kind": self.kind}
        return np.array([tuple(values.get(key, 0) for key in routing.RULE_KEYS)], routing.RULE)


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
    """llm-d's router, and the inference gateway's: a weighted sum of scores, each from 0 to 1.

    It scores a short queue, free KV cache, the share of the prompt that it believes cached, LoRA
    affinity, and where the adapter's weights are. All but the third come from metrics that it polls
    every `refresh_ms`. It first drops the replicas that have `waiting_limit` requests waiting or
    use over `kv_limit` of their KV cache, unless that drops all.
    """

    name, kind = "scorers", routing.SCORERS
    queue: float = Field(default=1, ge=0, le=1e6)
    kv_cache: float = Field(default=1, ge=0, le=1e6)
    prefix: float = Field(default=2, ge=0, le=1e6)
    lora: float = Field(default=1, ge=0, le=1e6)
    residency: float = Field(default=0, ge=0, le=1e6)
    waiting_limit: int = Field(default=5, ge=1, le=10**9)
    kv_limit: float = Field(default=0.8, gt=0, le=1)
    refresh_ms: float = Field(default=50, ge=0, le=1e9)


ROUTERS: dict[str, type[Router]] = {
    kind.name: kind for kind in (RoundRobin, Weights, LeastLoaded, Scorers)
}


def router(name: str, /, **settings: object) -> Router:
    """A rule for `simulate_fleet`, by its name or as in `scorers:queue=2,lora=6`."""
    plain = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in settings.items()}
    return choose("router", ROUTERS, name, plain)
