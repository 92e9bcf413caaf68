"""Track the model options that an encoder applies, so that an index keeps its vectors."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..config import Settings
from ..errors import UnsupportedError

Feature = Literal[
    "do_lower_case",
    "do_normalize",
    "layer_norm_eps",
    "modules",
    "no_modules",
    "preprocessor_config",
    "token_embeddings",
    "tokenizer_config",
    "truncate_dim",
    "use_residual",
    "whitespace",
]
SupportedValues = Mapping[str, Sequence[Any] | None]
"""The supported values of each key of a config file. None accepts any value."""


class FeatureSettings(Settings):
    features: list[Feature] | None = None


class FeatureSet:
    """The optional behaviors that change a model's vectors, as recorded in the `features` setting.

    A new model gets every feature that its files call for, and is rejected if they have an
    unsupported option. The model of an index gets only the recorded features, and is never
    rejected, since its queries must be encoded as its rows were.

    A change to the vectors of a model that already loads must be a new `Feature`.
    """

    def __init__(self, model: str, recorded: Sequence[Feature] | None) -> None:
        self._model, self._names, self.is_new = model, set(recorded or ()), recorded is None

    def __contains__(self, name: Feature) -> bool:
        return name in self._names

    def can_enable(self, name: Feature) -> bool:
        return self.is_new or name in self

    def enable(self, name: Feature) -> bool:
        """Add `name` if the model is new. Return whether the caller must apply it."""
        if self.is_new:
            self._names.add(name)
        return name in self

    def reject_option(self, file_name: str, key: str, value: Any) -> None:
        """Raise UnsupportedError if the model is new."""
        if self.is_new:
            raise UnsupportedError(
                f"the {file_name} of {self._model} sets {key} to {value!r:.200}, which is "
                "unsupported and may change its vectors"
            )

    def check_config(
        self, file_name: str, config: Mapping[str, Any], supported: SupportedValues
    ) -> None:
        """Reject each non-null value of `config` that `supported` does not list."""
        for key, value in config.items():
            values = supported.get(key, ())
            if value is not None and values is not None and value not in values:
                self.reject_option(file_name, key, value)

    def to_settings(self) -> dict[str, Any]:
        return {"features": sorted(self._names)} if self._names else {}
