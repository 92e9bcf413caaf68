"""A shard server's catalog: its part of a sharded index, at each generation that is in use."""

import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from ..cluster.generation import check_publishable, get_shard_name
from ..cluster.transport import open_shard
from ..errors import IndexLockedError, InvalidInputError, UnavailableError
from ..index import Index
from ..migration.rebuild import migrate_index
from ..shard.backend import LocalBackend
from ..shard.verify import verify_copy
from ..storage.errors import translate_write_errors
from ..storage.locks import DirectoryLock
from ..storage.manifest import read_manifest, sync_path
from ..system import get_memory_limit
from .catalog import Catalog, describe_error, log_open_errors
from .dialect import Collection
from .settings import ServerSettings

_POLL_INTERVAL_SECONDS = 0.5
_RETRY_INTERVAL_SECONDS = 10
_LEASE_SECONDS = 30
"""How long an old generation stays open after the last health check that names it."""


class ShardRegistry(Catalog):
    def __init__(self, settings: ServerSettings) -> None:
        if not read_manifest(settings.path).is_sharded:
            raise InvalidInputError(f"--part needs a sharded index, and {settings.path} is not one")
        super().__init__(settings)
        self._shards: dict[str, LocalBackend] = {}
        self._lease_times: dict[str, float] = {}
        self._is_loaded = False
        if directory := settings.copy_to:
            directory.mkdir(parents=True, exist_ok=True)
            try:
                self._copy_lock = DirectoryLock(directory)
            except IndexLockedError:
                message = f"another server copies to {directory}; each needs its own directory"
                raise IndexLockedError(message) from None

    def is_ready(self) -> bool:
        return self.is_warm and self._is_loaded

    def list_corrupt_names(self) -> list[str]:
        return [name for name, shard in self._shards.items() if shard.has_read_error()]

    def list_names(self) -> list[str]:
        return list(self._shards)

    def get_shard(self, name: str) -> LocalBackend:
        if (shard := self._shards.get(name)) is None:
            raise UnavailableError(f"this server does not hold {name!r:.80}")
        return shard

    def get_collection(self, name: str, verbatim: bool = False) -> Collection:
        return Collection(name, Index(self.get_shard(name)), verbatim)

    def renew_leases(self, generation_names: Iterable[str]) -> None:
        for name in self._lease_times.keys() & generation_names:
            self._lease_times[name] = time.monotonic()

    def open_all(self) -> dict[str, str]:
        errors = self._open_latest_generation()
        self._is_loaded = not errors
        threading.Thread(target=self._poll_manifest, args=[errors], daemon=True).start()
        return errors

    def _poll_manifest(self, errors: dict[str, str]) -> None:
        while True:
            time.sleep(_RETRY_INTERVAL_SECONDS if errors else _POLL_INTERVAL_SECONDS)
            previous_errors, errors = errors, self._open_latest_generation()
            log_open_errors(errors.items() - previous_errors.items())
            self._is_loaded = self._is_loaded or not errors

    def _open_latest_generation(self) -> dict[str, str]:
        """Open this part's shards that are not open yet. Return the errors by shard name."""
        try:
            migrate_index(self.path)
            generation = self.path / read_manifest(self.path).data_file
            self._lease_times[generation.name] = time.monotonic()
            self._drop_expired_generations()
        except Exception as error:
            return {self.path.name: describe_error(error)}
        (part, part_count), directories, errors = self.settings.part_numbers, {}, {}
        for path in generation.glob("shard-*"):
            suffix = path.name.removeprefix("shard-")
            if suffix.isdecimal() and int(suffix) % part_count == part - 1:
                directories[get_shard_name(generation.name, int(suffix))] = path
        for name in sorted(directories.keys() - self._shards.keys()):
            try:
                directory = self._copy_shard(directories[name], name)
                mmap_limit = get_memory_limit() // 2 // len(directories)
                shard = open_shard(directory, self.settings.io, mmap_limit)
                self._shards = {**self._shards, name: shard}
            except Exception as error:
                errors[name] = describe_error(error)
        return errors

    def _copy_shard(self, source: Path, name: str) -> Path:
        """Return the directory to open: a copy of `source` under `--copy-to`, or else `source`."""
        if not (directory := self.settings.copy_to):
            return source
        target, staging = directory / name, directory / f"{name}.draft"
        if not target.exists():
            with translate_write_errors(directory), DirectoryLock(source, shared=True):
                check_publishable(source.parent)
                lock_files = shutil.ignore_patterns("*-lock")
                shutil.copytree(source, staging, ignore=lock_files, dirs_exist_ok=True)
                verify_copy(staging / read_manifest(staging).data_file, source)
                for path in (*staging.iterdir(), staging):
                    sync_path(path)
                staging.rename(target)
        return target

    def _drop_expired_generations(self) -> None:
        cutoff, shards = time.monotonic() - _LEASE_SECONDS, self._shards
        leased = tuple(name for name, renewal in [*self._lease_times.items()] if renewal > cutoff)
        self._shards = {name: shard for name, shard in shards.items() if name.startswith(leased)}
        for name in shards.keys() - self._shards.keys():
            shards[name].stop_writing()
        for path in self.settings.copy_to.glob("shards-*.[0-9]*") if self.settings.copy_to else ():
            if not path.name.startswith(leased):
                shutil.rmtree(path)

    def close(self) -> None:
        for shard in self._shards.values():
            shard.stop_writing()
