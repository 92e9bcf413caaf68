"""The router's shard transport: concurrent binary HTTP calls, with failover between replicas."""

import logging
import math
import random
import threading
import time
from collections.abc import Iterator, Mapping
from itertools import batched
from typing import Any

from .. import errors
from ..cluster.backend import ShardedBackend
from ..cluster.generation import SERVERS, Generation, get_shard_name
from ..cluster.messages import ShardRequest
from ..cluster.transport import REPLICA_ERRORS, ShardTransport
from ..config import OpenSettings
from ..errors import SpannError, UnavailableError
from ..messages import decode_message, encode_message
from ..migration.rebuild import migrate_index
from ..storage.manifest import read_manifest
from ..wire import CONTENT_TYPE, parse_error
from .replicas import SHARDS_PATH, ReplicaSet
from .settings import ServerSettings

_MAX_CONCURRENT_CALLS = 64
_MAINTENANCE_INTERVAL_SECONDS = 0.5
_PENDING = object()
_NO_SERVER = "no server holds it; their logs may say why"


class HttpShardTransport(ShardTransport):
    def __init__(self, replicas: ReplicaSet, generation: Generation) -> None:
        self._replicas = replicas
        self._names = [get_shard_name(generation.name, n) for n in generation.shard_numbers]
        replicas.generations_in_use[id(generation)] = generation

    def try_send[R](self, requests: Mapping[int, ShardRequest[R]]) -> dict[int, R | SpannError]:
        results = {}
        for batch in batched(requests.items(), _MAX_CONCURRENT_CALLS, strict=False):
            distinct = {id(request): request for _, request in batch}  # A broadcast has only one.
            bodies = {key: encode_message(value, type(value)) for key, value in distinct.items()}
            calls = {n: self._call_shard(n, request, bodies[id(request)]) for n, request in batch}
            while calls:
                results.update({number: next(call) for number, call in calls.items()})
                calls = {n: call for n, call in calls.items() if results[n] is _PENDING}
        return results

    def _call_shard(self, number: int, request: ShardRequest, body: bytes) -> Iterator[Any]:
        """Yield `_PENDING` after sending each attempt, and then the decoded response or the error.

        Each healthy replica gets two attempts, because a pooled connection may be stale.
        """
        name, result, cause = self._names[number], _PENDING, ""
        servers = self._replicas.find_replicas(name)
        random.shuffle(servers)
        servers.sort(key=lambda server: name in server.corrupt_names)
        for attempt, server in enumerate(servers * 2, 1):
            if server.error:
                continue
            # A server can pass its health checks while its disk hangs.
            has_timeout, connection = request.name == "search" and attempt < len(servers), None
            try:
                connection = server.acquire_connection()
                connection.send("POST", f"{SHARDS_PATH}/{name}/{request.name}", body, CONTENT_TYPE)
                yield _PENDING
                response = connection.receive(self._replicas.timeout if has_timeout else math.inf)
            except OSError as error:
                if connection:
                    connection.close()
                server.close_idle_connections()
                result, cause = _PENDING, f"{server.url}: {error}"
                continue
            server.release_connection(connection)
            if response.status == 200:
                result = decode_message(response.body, request.response_type)
            else:
                result = parse_error(*response)
            if not isinstance(result, REPLICA_ERRORS):
                break
            if type(result) in (errors.RemoteError, errors.AccessError):  # Not the client's error.
                result, cause = _PENDING, str(result)
        if result is _PENDING:
            cause = cause or self._replicas.describe_errors() or _NO_SERVER
            result = UnavailableError(f"shard {number} has no live replica ({cause})")
        yield result

    def is_ready(self) -> bool:
        return all(map(self._replicas.find_replicas, self._names))

    def check_writable(self) -> None:
        """Require every server, because one that is down may be a replica that misses the write."""
        is_replicated = any(len(self._replicas.find_replicas(name)) > 1 for name in self._names)
        if is_replicated or any(server.is_read_only for server in self._replicas.servers.values()):
            message = "these shards are served by replicas; publish a new version instead"
            raise errors.ReadOnlyError(message)
        if (cause := self._replicas.describe_errors()) or not self.is_ready():
            cause = cause or "some are starting"
            raise UnavailableError(f"a write needs every shard server ({cause})")


def open_router(settings: ServerSettings) -> tuple[ShardedBackend, ReplicaSet]:
    """Open the sharded index at `settings.path` with its shards on the shard servers."""
    if not read_manifest(path := settings.path).is_sharded:
        raise errors.InvalidInputError(f"a router needs a sharded index, and {path} is not one")
    migrate_index(path)
    assert settings.cluster_key
    replicas = ReplicaSet(settings.cluster_key.get_secret_value(), settings.shard_timeout)
    is_writable = not (settings.read_only or settings.on_ray)
    options = OpenSettings(path=path, writable=is_writable and "on demand")
    backend = ShardedBackend(options, lambda generation: HttpShardTransport(replicas, generation))

    def run_maintenance() -> None:
        while True:
            try:
                url_files = (path / SERVERS).glob("[!.]*") if settings.on_ray else ()
                replicas.set_urls([*settings.shard_url, *(file.read_text() for file in url_files)])
                backend.finish_pending_write()
            except Exception as error:
                logging.getLogger("spann").warning("maintenance failed: %s", error)
            time.sleep(_MAINTENANCE_INTERVAL_SECONDS)

    threading.Thread(target=run_maintenance, daemon=True).start()
    return backend, replicas
