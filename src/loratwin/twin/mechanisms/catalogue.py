"""Every mechanism by name."""

from loratwin.twin.choices import choose
from loratwin.twin.mechanisms.admission import Admission
from loratwin.twin.mechanisms.ageing import Ageing
from loratwin.twin.mechanisms.base import Mechanism
from loratwin.twin.mechanisms.compression import Compression
from loratwin.twin.mechanisms.eviction import Eviction
from loratwin.twin.mechanisms.feedback import Feedback
from loratwin.twin.mechanisms.offload import Offload
from loratwin.twin.mechanisms.pool import Pool
from loratwin.twin.mechanisms.prefetch import Prefetch
from loratwin.twin.mechanisms.resident_first import ResidentFirst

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
