"""A server's collections, which are the indexes in its directory, and their aliases."""

import json
import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from .. import errors
from ..cluster.backend import ShardedBackend
from ..collection.documents.backend import DocumentBackend
from ..collection.recipe import get_encoder_label, matches_encoder_name
from ..encoders.protocol import EncoderIdentity
from ..encoders.registry import identify_encoder
from ..index import Index
from ..migration.rebuild import migrate_index
from ..storage.directory import discard_interrupted_build
from ..storage.errors import translate_write_errors
from ..storage.locks import DirectoryLock, get_file_id
from ..storage.manifest import MANIFEST_NAME, read_manifest, sync_path, write_atomically
from .cleanup import DELETED_PREFIX, clean_served_directory, remove_abandoned_copies
from .dialect import Collection
from .replicas import ReplicaSet
from .settings import ServerSettings
from .shard_transport import open_router
from .tasks import BackgroundTasks

_NAME_PATTERN = re.compile(r"[^\x00-\x1f\x7f<>:\"/\\|?*.][^\x00-\x1f\x7f<>:\"/\\|?*]*")
_MIGRATION_TIMEOUT_SECONDS = 5

_log = logging.getLogger("spann")


def check_name(name: str) -> str:
    """Return `name` if it is a single path component that is not hidden."""
    if not _NAME_PATTERN.fullmatch(name) or len(name.encode()) > 200:
        raise errors.InvalidInputError(
            "name: expected up to 200 bytes, with no leading dot, control characters or any of "
            f'<>:"/\\|?*, received {name!r:.80}'
        )
    return name


def _reject_choice(field: str, value: str, choices: Iterable[str], option: str) -> NoReturn:
    cause = f"{field}: this server has {sorted(set(choices))}, received {value!r:.80}"
    raise errors.InvalidInputError(f"{cause}; its operator can add one with {option}")


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, errors.SpannError) else repr(error)


def log_open_errors(names_and_causes: Iterable[tuple[str, str]]) -> None:
    for name, cause in names_and_causes:
        _log.error("a collection cannot be opened", extra={"collection": name, "cause": cause})


class Catalog:
    """Opens, caches, replaces and deletes the collections at `settings.path`.

    `path` is one index or a directory of indexes. Aliases and snapshots are stored inside it in
    both cases, because the parent of a single index does not belong to the server.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.path = settings, settings.path.absolute()
        self._single_name = self.path.name if (self.path / MANIFEST_NAME).exists() else None
        self._directory = self.path.parent if self._single_name else self.path
        if not settings.read_only:
            self.path.mkdir(parents=True, exist_ok=True)
        elif not self.path.is_dir():
            raise errors.IndexNotFoundError(f"{self.path} is not a directory")
        if not (settings.read_only or settings.is_router):
            clean_served_directory(self.path, self._list_index_paths())
        self._open_indexes: dict[str, tuple[object, Index]] = {}
        self._aliases_path = self.path / ".aliases.json"
        self._aliases_cache: tuple[object, dict[str, str]] = None, {}
        self._router: ShardedBackend | None = None
        self.replicas: ReplicaSet | None = None
        if settings.is_router:
            self._router, self.replicas = open_router(settings)
        self._allowed_encoders = list(map(identify_encoder, settings.encoder))
        self._lookalike_models = {path.resolve().name: path for path in settings.lookalike_model}
        self.tasks, self.is_warm = BackgroundTasks(), False
        self.lock = threading.RLock()  # Guards changes to collections, their config and aliases.
        self._migration_lock = threading.Lock()
        self.building_name: str | None = None  # The name that the running build job has reserved.

    def is_ready(self) -> bool:
        """Whether the warm-up has ended and, on a router, every shard has a live replica."""
        try:
            return self.is_warm and (not self._router or self._router.is_ready())
        except errors.SpannError:
            return False

    def _list_index_paths(self) -> list[Path]:
        if self._single_name:
            return [self.path]
        paths = (path.parent for path in self.path.glob(f"*/{MANIFEST_NAME}"))
        return sorted(path for path in paths if _NAME_PATTERN.fullmatch(path.name))

    def list_names(self) -> list[str]:
        return [path.name for path in self._list_index_paths()]

    def read_aliases(self) -> dict[str, str]:
        """Return collection names by alias, reloading the file if any server has changed it."""
        with suppress(FileNotFoundError):
            status = (path := self._aliases_path).stat()
            if (file_version := (status.st_ino, status.st_mtime_ns)) != self._aliases_cache[0]:
                try:
                    self._aliases_cache = file_version, json.loads(path.read_bytes())
                except ValueError as error:
                    raise errors.DamagedIndexError(f"{path} is damaged: {error}") from None
        return self._aliases_cache[1]

    def write_aliases(self, aliases: dict[str, str]) -> None:
        with translate_write_errors(self.path), write_atomically(self._aliases_path) as file:
            file.write(json.dumps(aliases).encode())
        self._aliases_cache = None, aliases

    def has_collection(self, name: str) -> bool:
        is_served = self._single_name in (None, check_name(name))
        return is_served and (self._directory / name / MANIFEST_NAME).exists()

    def resolve_alias(self, name: str) -> str:
        """Return the collection that `name` refers to. A collection shadows an alias."""
        return name if self.has_collection(name) else self.read_aliases().get(name, name)

    def get_collection(self, name: str, verbatim: bool = False) -> Collection:
        """Return the collection or alias `name`, opening its index if necessary."""
        if (index := self._get_cached_index(name)) is None:
            index = self._get_cached_index(name := self.resolve_alias(name))
        if index is None:
            index = self._open_index(name)
        try:
            return Collection(name, index, verbatim)
        except errors.IndexClosedError:  # A rebuild changed it from or to a sharded index.
            self._open_indexes.pop(name, None)
            return Collection(name, self._open_index(name), verbatim)

    def _get_cached_index(self, name: str) -> Index | None:
        """Return the open index `name`, or evict it if its directory was moved or removed.

        Active requests keep reading an evicted index, and its files close after the last one.
        """
        file_id, index = entry = self._open_indexes.get(name, (None, None))
        if index is None or file_id == get_file_id(index.path):
            return index
        with self.lock:
            if self._open_indexes.get(name) is entry:
                del self._open_indexes[name]
                index.stop_writing()
        return None

    def _stop_writing(self, name: str) -> None:
        if entry := self._open_indexes.get(name):
            entry[1].stop_writing()

    def _open_index(self, name: str) -> Index:
        if not self.has_collection(name):
            raise errors.IndexNotFoundError(f"Not found: Collection `{name}` doesn't exist!")
        # The write lock is taken at the first write, so another process can write until then.
        writable: Any = not self.settings.read_only and "on demand"
        if self._router:
            index = Index(DocumentBackend(self._router, bool(writable)))
        else:
            self._migrate_collection(name, _MIGRATION_TIMEOUT_SECONDS)
            index = Index.open(self._directory / name, writable=writable, io=self.settings.io)
        with self.lock:
            return self._open_indexes.setdefault(name, (get_file_id(index.path), index))[1]

    def _migrate_collection(self, name: str, timeout: float = -1) -> None:
        """Run one migration at a time, since each may use half of the memory.

        `timeout` bounds the wait for another, so that requests do not fill the thread pools.
        """
        if not read_manifest(path := self._directory / name).is_outdated:
            return
        if not self._migration_lock.acquire(timeout=timeout):
            message = f"collection {name!r} is being migrated to a new file format; retry later"
            raise errors.UnavailableError(message)
        try:
            migrate_index(path)
        finally:
            self._migration_lock.release()

    def iter_encoders(self) -> Iterator[EncoderIdentity]:
        """Yield the encoders that clients may use: those of `--encoder` and of served indexes."""
        yield from self._allowed_encoders
        for name in self.list_names():
            with suppress(Exception):  # One that cannot be opened must not affect the others.
                if recipe := self.get_collection(name).index.recipe:
                    yield recipe.encoder

    def find_encoder(self, name: str) -> EncoderIdentity:
        for identity in self.iter_encoders():
            if matches_encoder_name(identity, name):
                return identity
        _reject_choice("encoder", name, map(get_encoder_label, self.iter_encoders()), "--encoder")

    def find_lookalike_model(self, name: str) -> Path:
        if name not in self._lookalike_models:
            _reject_choice("model", name, self._lookalike_models, "--lookalike-model")
        return self._lookalike_models[name]

    def get_new_path(self, name: str) -> Path:
        """Return the directory for a new collection, or raise if `name` is not available."""
        if self._single_name:
            message = "this server has one index; serve its parent directory to add others"
            raise errors.ReadOnlyError(message)
        if self.has_collection(name) or name in self.read_aliases() or name == self.building_name:
            raise errors.IndexExistsError(f"Wrong input: Collection `{name}` already exists!")
        return self._directory / name

    def restore_collection(self, name: str, source: Index) -> None:
        """Create or replace the collection `name` with a copy of `source`."""
        if self._router:
            message = "a router takes no snapshots; publish a new version instead"
            raise errors.UnsupportedError(message)
        with self.lock:
            path = self._directory / name if self.has_collection(name) else self.get_new_path(name)
            self._stop_writing(name)
            source.backup(path, overwrite=True)

    def delete_collection(self, name: str) -> bool:
        """Delete the collection `name`, its aliases and temporary copies. Return if it existed."""
        if not self._single_name:
            discard_interrupted_build(self.path / check_name(name))
            remove_abandoned_copies(self.path)
        with self.lock:
            if not self.has_collection(name):
                return False
            if self._single_name:
                raise errors.ReadOnlyError("this server has one index, which it cannot delete")
            self._stop_writing(name)
            deleted_path = self._directory / f"{DELETED_PREFIX}{secrets.token_hex(8)}"
            with translate_write_errors(self._directory), DirectoryLock(self._directory / name):
                (self._directory / name).rename(deleted_path)
                self._open_indexes.pop(name, None)
                sync_path(self._directory)
            if name in (aliases := self.read_aliases()).values():
                self.write_aliases({key: value for key, value in aliases.items() if value != name})
        with suppress(FileNotFoundError):  # A concurrent cleanup may remove it first.
            deleted_path.unlink() if deleted_path.is_symlink() else shutil.rmtree(deleted_path)
        return True

    def open_all(self) -> dict[str, str]:
        """Open and warm up every collection. Return the errors by collection name."""
        causes = {}
        for name in self.list_names():
            try:
                self._migrate_collection(name)
                index = self.get_collection(name).index
                while self._router and not self._router.is_ready():
                    self.tasks.exit_if_cancelled()
                    time.sleep(0.1)
                # This loads the search and routing kernels, and detects extensive corruption.
                index.search([1.0] * index.dim, nprobe=1, partial=True)
                if index.recipe and self.settings.workers == 1:  # A GPU context cannot be forked.
                    index.recipe.load_encoder()
            except Exception as error:
                causes[name] = describe_error(error)
        return causes

    def close(self) -> None:
        for name in list(self._open_indexes):
            self._stop_writing(name)
