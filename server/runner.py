"""Run the server: uvicorn in this process, or in several workers that gunicorn forks from it."""

import logging
import os
import re
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, cast

import uvicorn
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from gunicorn.workers.base import Worker
from pythonjsonlogger.json import JsonFormatter

from ..errors import DamagedIndexError, InvalidInputError
from ..parallel import report_progress
from ..system import set_mmap_threshold
from ..warmup import warm_kernels
from .app import create_app
from .catalog import Catalog, describe_error, log_open_errors
from .settings import ServerSettings
from .shard_registry import ShardRegistry

_SHUTDOWN_TIMEOUT_SECONDS = 60
_CANCEL_TIMEOUT_SECONDS = 5
_REDACTED_ERROR = DamagedIndexError("the id table is corrupt; spann verify gives the details")

_log = logging.getLogger("spann")


def serve(settings: ServerSettings, on_ready: Callable[[int], None] | None = None) -> None:
    """Serve until SIGTERM or SIGINT. `on_ready` is called with the port after the warm-up."""
    set_mmap_threshold()
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(["levelname", "name", "message"], timestamp=True))
    handler.addFilter(_redact_point_ids)
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    _log.setLevel(logging.INFO)

    if threading.current_thread() is threading.main_thread():
        # uvicorn replaces this handler while it runs, and calls it after its graceful shutdown.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    catalog = ShardRegistry(settings) if settings.part else Catalog(settings)
    _choose_temporary_directory(settings)
    config = uvicorn.Config(
        create_app(catalog),
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key and str(settings.tls_key),
    )
    try:
        config.load()
    except OSError as error:
        raise InvalidInputError(f"cannot use the TLS certificate and key: {error}") from None
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    _log.info("listening", extra={"host": settings.host, "port": port})

    def warm_up() -> None:
        with report_progress(lambda *_: catalog.tasks.exit_if_cancelled()):
            log_open_errors(catalog.open_all().items())
            try:
                if not settings.is_router:
                    warm_kernels(writes=not settings.read_only)
            except Exception as error:
                message = "the warm-up failed, so the first requests may be slow"
                _log.warning(message, extra={"cause": describe_error(error)})
        catalog.is_warm = True
        _log.info("ready" if catalog.is_ready() else "not ready")
        if on_ready:
            on_ready(port)

    if settings.workers == 1:
        catalog.tasks.start_task(warm_up)
        _run_until_signal(uvicorn.Server(config), listener, catalog)
    else:
        warm_up()  # Before the fork, so that the workers share the centroids' read-only pages.
        _Supervisor(config, listener, settings.workers).run()


def _run_until_signal(server: uvicorn.Server, listener: socket.socket, catalog: Catalog) -> None:
    try:
        server.run([listener])
    except (SystemExit, KeyboardInterrupt) as error:
        if not catalog.tasks.cancel_tasks(_CANCEL_TIMEOUT_SECONDS):
            # Finalization could crash a thread that is in LLVM. The next start removes its files.
            os._exit(getattr(error, "code", 1))
        raise


def _choose_temporary_directory(settings: ServerSettings) -> None:
    """Set TMPDIR to a writable directory if, as on a read-only root file system, it has none."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        data_directory = settings.copy_to if settings.read_only else settings.path
        for directory in (data_directory, "/dev/shm"):
            if directory and os.access(directory, os.W_OK):
                os.environ["TMPDIR"] = str(directory)
                return
        if settings.workers > 1:
            raise InvalidInputError("--workers needs a writable directory; set TMPDIR") from None


def _redact_point_ids(record: logging.LogRecord) -> bool:
    """Replace a logged corruption error that names a point id. Responses still include it."""
    for argument in record.args or ():
        if isinstance(argument, DamagedIndexError) and re.search(r"\bid\b", str(argument)):
            record.args = tuple(_REDACTED_ERROR if a is argument else a for a in record.args or ())
    return True


class _UvicornWorker(Worker):
    def run(self) -> None:
        uvicorn.Server(cast(uvicorn.Config, self.wsgi)).run(self.sockets)


class _RootLogger(Logger):
    def setup(self, _config: object) -> None:
        """Send gunicorn's records to the root logger's JSON handler."""
        self.error_log.propagate = True


class _Supervisor(BaseApplication):
    """Forks `worker_count` workers that accept on `listener`, and replaces any that exit."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, worker_count: int) -> None:
        self._config = config
        self._options = {
            "bind": f"fd://{listener.detach()}",
            "workers": worker_count,
            "worker_class": _UvicornWorker,
            "logger_class": _RootLogger,
            "timeout": 0,  # The workers send no heartbeat.
            "graceful_timeout": _SHUTDOWN_TIMEOUT_SECONDS,
            "control_socket_disable": True,
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        """Return what each worker receives as its `wsgi` attribute."""
        return self._config
