"""A generation: the directory of shards from one build, and the router's files in it."""

import threading
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from ..config import Settings
from ..errors import DamagedIndexError, UnsupportedError
from ..storage.database import append_checksum, strip_checksum
from ..storage.errors import translate_write_errors
from ..storage.manifest import write_atomically
from .routing import Routing

ROUTING, STATE, PENDING, TUNING = "routing.npz", "state", "pending", "tuning"
SERVERS = "servers"
"""The directory, next to the generation, in which each Ray server writes its URL to a file."""


class RouterCurve(Settings):
    """The router's calibration at one k."""

    remoteness: float
    """The median ratio of the k-th neighbor's distance to a route's reference distance."""
    thresholds: dict[float, float]
    """For each recall target, ascending, the priority from which a shard is searched."""


class RouterState(Settings):
    """The contents of the router's state file."""

    curves: dict[int, RouterCurve] = {}  # noqa: RUF012
    """By k, ascending. If there are none, every query goes to every shard."""
    calibrated_changes: int = 0
    calibrated_count: int = 0
    metadata: dict[str, JsonValue] = {}  # noqa: RUF012
    owner: str | None = None
    """The id of the only router that may write. It is generated at the first write."""
    is_claimed: bool = False
    """Whether every shard has recorded `owner`. If so, a shard without it is a stale copy."""


def get_shard_directory(generation: Path, number: int) -> Path:
    return generation / f"shard-{number}"


def get_shard_name(generation: str, number: int) -> str:
    return f"{generation}.{number}"


def read_checksummed(path: Path) -> bytes | None:
    """Return the verified content of `path`, or None if the file does not exist."""
    try:
        return bytes(strip_checksum(path.name.encode(), path.read_bytes()))
    except FileNotFoundError:
        return None
    except DamagedIndexError:
        raise DamagedIndexError(f"{path} is damaged: it fails its checksum") from None


def write_checksummed(path: Path, content: bytes) -> None:
    with translate_write_errors(path.parent), write_atomically(path) as file:
        file.write(append_checksum(path.name.encode(), content))


def check_publishable(directory: Path) -> None:
    """Reject a generation that has been written to: replicas that copy it could diverge."""
    if RouterState.model_validate_json(read_checksummed(directory / STATE) or b"{}").owner:
        raise UnsupportedError(
            f"{directory.parent} has been written to; replicas serve a copy made by spann backup"
        )


def write_state(directory: Path, state: RouterState) -> None:
    write_checksummed(directory / STATE, state.model_dump_json().encode())


class Generation:
    def __init__(self, directory: Path) -> None:
        self.directory, self.name = directory, directory.name
        self.routing = Routing.load(directory / ROUTING)
        self.shard_numbers = range(self.routing.shard_count)
        self._state_lock = threading.RLock()
        self._state_bytes = read_checksummed(directory / STATE)
        if self._state_bytes is None:
            raise DamagedIndexError(f"{directory} is damaged: its {STATE} file is missing")
        self.state = RouterState.model_validate_json(self._state_bytes)

    @property
    def owner(self) -> str:
        """The owner id, qualified by generation so that a backup ignores the original's owner."""
        return f"{self.name}/{self.state.owner}"

    def reload_state(self) -> None:
        """Reload `state`, which another process may write. It is kept if the file was removed."""
        with self._state_lock:
            content = read_checksummed(self.directory / STATE)
            if content and content != self._state_bytes:
                self.state, self._state_bytes = RouterState.model_validate_json(content), content

    def update_state(self, **changes: Any) -> None:
        """Apply `changes` to the state file. The caller holds the directory's write lock."""
        self.reload_state()
        write_state(self.directory, self.state.model_copy(update=changes))
        self.reload_state()
