"""How an index makes its vectors. It is kept in the index's metadata."""

from pathlib import PurePath
from typing import Any

from ..config import COLUMN_FORMATS_KEY, RECIPE_KEY, MetadataSettings, Settings
from ..encoders.protocol import Encoder, EncoderIdentity
from ..encoders.registry import load_identity
from ..errors import InvalidInputError

PASSAGE, LINKS = "_passage", "links"
PASSAGE_NUMBER = f"{PASSAGE}.number"
_DERIVED_SETTINGS = {"features", "pooling", "query_prefix", "document_prefix"}


class Recipe(Settings):
    encoder: EncoderIdentity
    takes: str
    field: str
    """The payload key that holds a record's text, or its file's name."""
    has_links: bool
    sampled_rows: int = 0
    """The index's size when spans of its text were last taken as queries to calibrate on."""
    is_tuned: bool = False
    """Whether real queries have taken their place."""

    @staticmethod
    def from_encoder(identity: EncoderIdentity, field: str | None = None) -> Recipe:
        encoder = load_identity(identity)
        takes, has_links = encoder.takes, bool(encoder.neighbours)
        return Recipe(encoder=identity, takes=takes, field=field or takes, has_links=has_links)

    @property
    def is_text(self) -> bool:
        return self.takes == "text"

    @property
    def label(self) -> str:
        """Its name for clients, who have no need of this machine's paths."""
        return get_encoder_label(self.encoder)

    def load_encoder(self) -> Encoder:
        return load_identity(self.encoder)

    def get_indexed_keys(self) -> list[str]:
        return [PASSAGE_NUMBER] * self.is_text + [LINKS] * self.has_links

    def to_metadata(self, **changes: Any) -> dict[str, Any]:
        return {RECIPE_KEY: self.model_dump() | changes}


def is_same_encoding(one: Recipe | None, other: Recipe | None) -> bool:
    """Whether two indexes make and keep their records in the same way."""
    return (one and (one.encoder, one.field)) == (other and (other.encoder, other.field))


def is_same_model(one: EncoderIdentity, other: EncoderIdentity) -> bool:
    """Whether two encoders are equal, apart from the settings read from their model's files."""
    keys = (one.settings.keys() | other.settings.keys()) - _DERIVED_SETTINGS
    is_same_code = (one.name, one.model, one.revision) == (other.name, other.model, other.revision)
    return is_same_code and all(one.settings.get(key) == other.settings.get(key) for key in keys)


def check_user_metadata(values: Any) -> dict[str, Any]:
    """Check what an application would put beside the recipe."""
    checked = MetadataSettings.parse(metadata=values).metadata
    for key in checked.keys() & {RECIPE_KEY, COLUMN_FORMATS_KEY}:
        raise InvalidInputError(f"metadata: the key {key!r} is reserved for the index's own use")
    return checked


def get_encoder_label(identity: EncoderIdentity) -> str:
    model = PurePath(identity.model or identity.name)
    return model.name if model.is_absolute() else identity.model or identity.name


def matches_encoder_name(identity: EncoderIdentity, name: str) -> bool:
    label = get_encoder_label(identity)
    names = identity.name, str(identity), label, label.rpartition("/")[2]
    return name.lower() in map(str.lower, names)
