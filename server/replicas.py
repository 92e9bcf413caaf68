"""The router's view of its shard servers: their health, their shards and their connections."""

import logging
import time
import weakref
from collections.abc import Iterable
from contextlib import closing, suppress
from threading import Thread

from pydantic_core import from_json

from ..cluster.generation import Generation
from ..errors import AccessError, OverloadedError, SpannError
from ..wire import parse_error
from .http_client import Connection

SHARDS_PATH, PROTOCOL_VERSION = "/shards", 2
_CHECK_INTERVAL_SECONDS = 0.5
_MAX_IDLE_SECONDS = 60  # Less than a server's keep-alive timeout.

_log = logging.getLogger("spann")


class ShardServer:
    """A shard server's state at its last health check, and a pool of connections to it."""

    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        self.url, self._api_key, self._timeout = url, api_key, timeout
        self.shard_names: frozenset[str] = frozenset()
        self.corrupt_names: frozenset[str] = frozenset()
        self.is_read_only = False
        self.error: str | None = "it has not answered yet"
        self._idle_connections: list[tuple[Connection, float]] = []

    def acquire_connection(self) -> Connection:
        """Return a connection whose requests are cancelled as soon as a health check fails."""
        with suppress(IndexError):
            while True:
                connection, release_time = self._idle_connections.pop()
                if time.monotonic() - release_time < _MAX_IDLE_SECONDS:
                    return connection
                connection.close()
        return Connection(self.url, self._api_key, self._timeout, lambda: self.error)

    def release_connection(self, connection: Connection) -> None:
        self._idle_connections.append((connection, time.monotonic()))

    def close_idle_connections(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_connections.pop()[0].close()

    def check_health(self, generation_names: Iterable[str]) -> None:
        """Update the state, and renew the server's leases on `generation_names`."""
        cause = None
        try:
            with closing(Connection(self.url, self._api_key, self._timeout)) as connection:
                connection.send("GET", f"{SHARDS_PATH}?in_use={','.join(generation_names)}")
                response = connection.receive(self._timeout)
            if response.status == 401:
                raise AccessError("it has another SPANN_CLUSTER_KEY")
            if response.status != 200:
                raise parse_error(*response)
            state = from_json(response.body)
            if (version := state.get("protocol", 1)) != PROTOCOL_VERSION:
                raise ValueError(f"it speaks protocol {version}, and the router {PROTOCOL_VERSION}")
            self.shard_names, self.is_read_only = frozenset(state["names"]), state["read_only"]
            self.corrupt_names = frozenset(state.get("corrupt_names", ()))
        except OverloadedError:
            return
        except (OSError, SpannError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = str(error)
            self.close_idle_connections()
        if cause != self.error:
            event = "a shard server is down" if cause else "a shard server is up"
            _log.warning(event, extra={"url": self.url, "cause": cause})
        self.error = cause


class ReplicaSet:
    """The shard servers. Each has its own health check thread, so a hung one delays no other."""

    def __init__(self, api_key: str, timeout: float) -> None:
        self._api_key, self.timeout = api_key, timeout
        self.servers: dict[str, ShardServer] = {}
        self.generations_in_use = weakref.WeakValueDictionary[int, Generation]()

    def set_urls(self, urls: Iterable[str]) -> None:
        """Start checking the servers that are new in `urls`, and stop checking those not in it."""
        previous, options = self.servers, (self._api_key, self.timeout)
        self.servers = {url: previous.get(url) or ShardServer(url, *options) for url in urls}
        for url in self.servers.keys() - previous.keys():
            Thread(target=self._poll_health, args=[self.servers[url]], daemon=True).start()

    def find_replicas(self, shard_name: str) -> list[ShardServer]:
        """Return the healthy servers of the shard `shard_name`."""
        healthy = (server for server in self.servers.values() if not server.error)
        return [server for server in healthy if shard_name in server.shard_names]

    def describe_errors(self) -> str:
        """Return the errors of up to three unhealthy servers, or "" if all are healthy."""
        unhealthy = [server for server in self.servers.values() if server.error]
        return "; ".join(f"{server.url}: {server.error}" for server in unhealthy[:3])

    def _poll_health(self, server: ShardServer) -> None:
        while self.servers.get(server.url) is server:
            generations = (reference() for reference in self.generations_in_use.valuerefs())
            server.check_health([generation.name for generation in generations if generation])
            time.sleep(_CHECK_INTERVAL_SECONDS)
        server.error = "it is no longer listed"
        server.close_idle_connections()
