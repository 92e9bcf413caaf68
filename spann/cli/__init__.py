"""The `spann` command.

`--help` imports neither NumPy nor pydantic: each command imports what it needs, and `spann.Index`
loads on first use.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from ..errors import SpannError
from ..system import limit_native_threads
from .commands.benchmark import bench, demo
from .commands.encode import embed, encoders
from .commands.indexes import backup, build, info, migrate, optimize, plan, tune, verify
from .commands.rows import delete, export, upsert
from .commands.search import lookalike, search
from .commands.serve import cluster, serve
from .commands.train import train

_COMMANDS = [
    *(demo, plan, build, search, lookalike, serve, info, tune, bench),
    *(upsert, delete, export, verify, backup, optimize, migrate, cluster),
    *(encoders, embed, train),
]


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise SystemExit, so that temporary files are removed."""
    exit_codes = []

    def raise_exit(number: int, _frame: object) -> None:
        exit_codes.append(128 + number)
        raise SystemExit(128 + number)

    with ExitStack() as cleanup:
        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGTERM, signal.SIGHUP):
            if is_main_thread and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores one
                cleanup.callback(signal.signal, number, signal.signal(number, raise_exit))
        try:
            yield
        except Exception:
            if not exit_codes:
                raise
        if exit_codes:  # Native code, such as DuckDB, replaced or discarded the exception.
            raise SystemExit(exit_codes[0])


class _ErrorReportingGroup(click.Group):
    """Reports expected errors as one line instead of a traceback."""

    def invoke(self, context: click.Context) -> Any:
        limit_native_threads()
        try:
            with _exit_on_signals():
                return super().invoke(context)
        except BrokenPipeError:
            raise  # click handles it, and exits without a message
        except (SpannError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"out of memory: {error}") from None


@click.group(cls=_ErrorReportingGroup, commands=_COMMANDS)
@click.version_option(package_name="spann-search")
def main() -> None:
    """Vector search from SSD, for collections that no longer fit in RAM."""
