"""What drafts the tokens of a server that speculates."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from loratwin.core.errors import InputError
from loratwin.core.estimate.architecture import Architecture
from loratwin.core.estimate.model_files import ModelFiles, ModelSource, find_model
from loratwin.core.estimate.read_config import read_architecture
from loratwin.core.profile.shapes import config_size
from loratwin.core.profile.speculation import Method

# EAGLE-3 reads three of the model's layers. Its own attention also sees the token's embedding,
# which costs about as much as projecting one and a half more.
_EAGLE3_WIDTHS = 4.5


class Draft(NamedTuple):
    method: Method
    model: Architecture | None = None  # n-grams need none
    files: ModelFiles | None = None  # if it has its own


def find_draft(source: ModelSource, target: Architecture) -> Draft:
    word = source.strip().lower() if isinstance(source, str) else None
    if word == "ngram":
        return Draft("ngram")
    if word == "mtp":
        return Draft("mtp", _mtp_of(target))
    files = find_model(source)
    config: dict[str, Any] = files.config
    if isinstance(inner := config.get("transformer_layer_config"), Mapping):  # `speculators`' form
        config = {**inner, "draft_vocab_size": config.get("draft_vocab_size")}
    model = read_architecture(config | {"architectures": None}, files.name)
    shape, hidden = model.shape, target.shape.hidden_size
    is_eagle3 = config.get("draft_vocab_size") or "eagle3" in str(files).lower()
    if not is_eagle3 and (shape.layers > 1 or shape.hidden_size != hidden):
        return Draft("draft_model", model, files)
    if shape.hidden_size != hidden:
        raise InputError(
            f"The draft {files.name} has a hidden_size of {shape.hidden_size:,}, and "
            f"{target.shape.name} of {hidden:,}. Give a draft that was trained for this model."
        )
    words = config_size(config, files.name, "draft_vocab_size", default=shape.vocab_size)
    model = replace(
        model,
        shape=shape.model_copy(update={"vocab_size": words}),
        rotary_values=0,
        taken_width=int(hidden * (_EAGLE3_WIDTHS if is_eagle3 else 2)),
        vocabulary_tables=int(bool(is_eagle3)),
    )
    return Draft("eagle3" if is_eagle3 else "eagle", model, files)


def _mtp_of(target: Architecture) -> Architecture:
    """One layer with attention, like the model's own. It drafts every token in turn."""
    if not target.has_mtp:
        raise InputError(
            f"The config of {target.shape.name} names no MTP layers. Give --draft-model ngram, or "
            "a draft's config."
        )
    attention = target.attention[0]._replace(layers=1)
    if latent := attention.latent:
        attention = attention._replace(
            latent=latent._replace(index_layers=min(1, latent.index_layers))
        )
    mlps = [mlp for mlp in target.mlps if (mlp.part != "mlp") == target.has_experts]
    return Architecture(
        target.shape.model_copy(update={"layers": 1}),
        target.family,
        (attention,),
        tuple(mlp._replace(layers=1) for mlp in mlps),
        taken_width=2 * target.shape.hidden_size,
        vocabulary_tables=0,
    )
