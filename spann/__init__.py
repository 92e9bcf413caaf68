"""Vector search from SSD, for collections that no longer fit in RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    AccessError,
    DamagedIndexError,
    IndexClosedError,
    IndexExistsError,
    IndexLockedError,
    IndexNotFoundError,
    InvalidInputError,
    OverloadedError,
    ReadOnlyError,
    RemoteError,
    RowNotFoundError,
    SpannError,
    StorageError,
    UnavailableError,
    UnreadableError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from .client import connect
    from .index import Index
    from .results import Cost, Hits, Page, Row, Stats

__all__ = [
    "AccessError",
    "Cost",
    "DamagedIndexError",
    "Hits",
    "Index",
    "IndexClosedError",
    "IndexExistsError",
    "IndexLockedError",
    "IndexNotFoundError",
    "InvalidInputError",
    "OverloadedError",
    "Page",
    "ReadOnlyError",
    "RemoteError",
    "Row",
    "RowNotFoundError",
    "SpannError",
    "Stats",
    "StorageError",
    "UnavailableError",
    "UnreadableError",
    "UnsupportedError",
    "connect",
]


def __getattr__(name: str) -> Any:
    """Load on first use, so that commands which search nothing do not wait for Numba."""
    if name in ("encoders", "training"):
        return import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Index": ".index", "connect": ".client"}.get(name, ".results")
    return getattr(import_module(module, __name__), name)
