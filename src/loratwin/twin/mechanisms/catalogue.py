"""Every mechanism by name, and how the command line spells one."""

from pydantic import ValidationError

from loratwin.errors import InputError
from loratwin.files import first_problem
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
    if name not in MECHANISMS:
        raise InputError(f"Unknown mechanism {name!r}. Give one of: {', '.join(MECHANISMS)}.")
    try:
        return MECHANISMS[name].model_validate(settings)
    except ValidationError as error:
        known = ", ".join(MECHANISMS[name].model_fields)
        raise InputError(f"{name}: {first_problem(error)}. Its settings are: {known}.") from None


def parse_mechanism(text: str) -> Mechanism:
    """From `NAME` or `NAME:KEY=VALUE,KEY=VALUE`."""
    name, _, rest = text.partition(":")
    pairs = (setting.partition("=") for setting in rest.split(",") if setting.strip())
    return mechanism(name.strip().lower(), **{key.strip(): v.strip() for key, _, v in pairs})
