"""A router or a mechanism, chosen by its name and settings."""

from collections.abc import Mapping
from typing import TypeVar

from pydantic import ValidationError

from loratwin.core.errors import InputError
from loratwin.core.storage.files import Frozen, first_problem

Choice = TypeVar("Choice", bound=Frozen)


def choose(
    noun: str, kinds: Mapping[str, type[Choice]], text: str, settings: Mapping[str, object]
) -> Choice:
    """`text` is `NAME` or `NAME:KEY=VALUE,KEY=VALUE`, and `settings` add to its own."""
    name, _, rest = text.partition(":")
    name = name.strip().lower()
    if name not in kinds:
        raise InputError(f"Unknown {noun} {name!r}. Give one of: {', '.join(kinds)}.")
    pairs = [setting.partition("=") for setting in rest.split(",") if setting.strip()]
    own = {key.strip().lower().replace("-", "_"): value.strip() for key, _, value in pairs}
    if len(own) < len(pairs):
        raise InputError(f"The {noun} {text!r} has a setting twice. Give each once.")
    try:
        return kinds[name].model_validate({**own, **settings})
    except ValidationError as error:
        known = ", ".join(kinds[name].model_fields)
        raise InputError(f"{name}: {first_problem(error)}. Its settings are: {known}.") from None
