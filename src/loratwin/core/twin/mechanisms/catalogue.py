"""Every mechanism by name."""

from loratwin.core.twin.choices import choose
from loratwin.core.twin.mechanisms.admission import Admission
from loratwin.core.twin.mechanisms.ageing import Ageing
from loratwin.core.twin.mechanisms.base import Mechanism
from loratwin.core.twin.mechanisms.compression import Compression
from loratwin.core.twin.mechanisms.eviction import Eviction
from loratwin.core.twin.mechanisms.feedback import Feedback
from loratwin.core.twin.mechanisms.offload import Offload
from loratwin.core.twin.mechanisms.pool import Pool
from loratwin.core.twin.mechanisms.prefetch import Prefetch
from loratwin.core.twin.mechanisms.resident_first import ResidentFirst

MECHANISMS: dict[str, type[Mechanism]] = {
    kind.name: kind
    for kind in (
        Eviction,
        Prefetch,
        Pool,
        ResidentFirst,
        Ageing,
        Feedback,
        Admission,
        Compression,
        Offload,
    )
}


def mechanism(name: str, /, **settings: object) -> Mechanism:
    """A what-if change to vLLM, for `ServerConfig(mechanisms=...)`."""
    return choose("mechanism", MECHANISMS, name, settings)
