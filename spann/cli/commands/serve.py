"""Commands that start servers: one HTTP server, or shard servers on a Ray cluster."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from ...errors import InvalidInputError, require_extra
from .. import options

_ray_address = click.option(
    "--ray", metavar="ADDRESS", default="auto", show_default=True, help="The Ray cluster."
)


def _make_option(name: str, help: str, **attributes: Any) -> Any:
    """Return the option --`name`, which can also be set by a SPANN_ environment variable."""
    attributes["envvar"] = f"SPANN_{name.upper().replace('-', '_')}"
    return click.option(f"--{name}", show_envvar=True, default=None, help=help, **attributes)


_cluster_key = _make_option("cluster-key", "The key shared by a router and its shard servers.")


@click.command()
@click.argument("path", type=options.PATH)
@_make_option("host", "A non-loopback address requires a key.  [default: 127.0.0.1]")
@_make_option("port", "0 selects a free port.  [default: 6333]", type=int)
@_make_option("api-key", "The full-access key. Prefer the variable: other users can see flags.")
@_make_option("read-only-key", "A key that cannot write.")
@_make_option("tls-cert", "A PEM certificate.", type=options.PATH)
@_make_option("tls-key", "The certificate's private key.", type=options.PATH)
@_make_option("import-dir", "The directory that build jobs may read from.", type=options.PATH)
@_make_option("encoder", "An encoder or model that clients may use. Repeatable.", multiple=True)
@_make_option(
    "lookalike-model",
    "A model directory from spann train metaheac. Repeatable.",
    type=options.PATH,
    multiple=True,
)
@_make_option("read-only", "Reject every write.", is_flag=True)
@_make_option("workers", "Worker processes, with --read-only.  [default: 1]", type=int)
@_make_option("io", "auto, direct or cached.  [default: auto]")
@_make_option("max-body", "Maximum request size.  [default: 64MiB]")
@_make_option("max-snapshot", "Maximum size of an uploaded snapshot.  [default: 64GiB]")
@_make_option("max-queue", "Maximum pending requests; more get 429.  [default: 256]", type=int)
@_make_option("access-log", "Log every request.", is_flag=True)
@_make_option(
    "part", "Run as a shard server: 2/3 serves the second of every 3 shards.", metavar="I/N"
)
@_make_option("copy-to", "Serve --part from a copy in this directory.", type=options.PATH)
@_make_option("shard-url", "Run as a router to this shard server. Repeatable.", multiple=True)
@_make_option("on-ray", "Run as a router to the servers of spann cluster up.", is_flag=True)
@_make_option("shard-timeout", "Shard health check timeout, in seconds.  [default: 5]", type=float)
@_cluster_key
def serve(**settings: Any) -> None:
    """Serve the index at PATH, or the directory of indexes there, in Qdrant's REST dialect."""
    with require_extra("spann serve", "server"):
        from ...server.runner import serve
        from ...server.settings import ServerSettings
    serve(ServerSettings.parse(**options.drop_unset(settings)))


@click.group()
def cluster() -> None:
    """Schedule and restart read-only shard servers on Ray."""


def _run_shard_server(
    settings: dict[str, Any],
    part_count: int,
    part: int,
    replica: int,
    host: str,
    publish_url: Callable[[str], None],
) -> None:
    from ...server.runner import serve
    from ...server.settings import ServerSettings

    directory = settings["copy_to"] / f"{settings['path'].name}-{part + 1}-{replica + 1}"
    overrides = {"host": host, "port": 0, "part": f"{part + 1}/{part_count}", "copy_to": directory}
    server_settings = ServerSettings.parse(**settings | overrides)
    serve(server_settings, lambda port: publish_url(f"http://{host}:{port}"))


@cluster.command()
@options.index
@_ray_address
@click.option("--copy-to", type=options.PATH, required=True, help="A node-local SSD directory.")
@click.option("--replicas", type=click.IntRange(1), default=2, show_default=True)
@click.option("--parts", type=click.IntRange(1), help="Shard groups.  [default: one per node]")
@_cluster_key
def up(
    index: Path, ray: str, copy_to: Path, replicas: int, parts: int | None, cluster_key: str
) -> None:
    """Start servers for INDEX, which must be mounted at the same path on every node."""
    from ...cluster import ray_runtime
    from ...cluster.generation import Generation, check_publishable
    from ...migration.rebuild import migrate_index
    from ...server.settings import ServerSettings
    from ...storage.manifest import read_manifest

    migrate_index(index)
    if not (manifest := read_manifest(index)).is_sharded:
        raise InvalidInputError(f"expected a sharded index, and {index} is not one")
    generation = Generation(index / manifest.data_file)
    check_publishable(generation.directory)
    settings = {"path": index.resolve(), "copy_to": copy_to.absolute(), "read_only": True}
    settings |= {"cluster_key": cluster_key}
    ServerSettings.parse(**settings, part="1/1")
    shard_count = len(generation.shard_numbers)
    ray_runtime.start_servers(
        ray, index, parts, shard_count, replicas, partial(_run_shard_server, settings)
    )
    click.echo(f"The servers are starting. Route to them with: spann serve {index} --on-ray")


@cluster.command()
@options.index
@_ray_address
@options.json_lines
def status(index: Path, ray: str, as_json: bool) -> None:
    """List the servers of INDEX."""
    from ...cluster import ray_runtime

    servers = ray_runtime.get_server_statuses(ray, index)
    for server in servers:
        label = f"part {server['part']}, replica {server['replica']}"
        state = "ready" if server["ready"] else "starting"
        click.echo(json.dumps(server) if as_json else f"{label}: {state} {server['url'] or ''}")
    if not servers:
        raise click.ClickException(f"{index} has no servers")


@cluster.command()
@options.index
@_ray_address
def down(index: Path, ray: str) -> None:
    """Stop the servers of INDEX. Their local copies remain, to speed up the next start."""
    from ...cluster import ray_runtime

    click.echo(f"Stopped {ray_runtime.stop_servers(ray, index)} servers.")
