"""Run `spann serve` in a subprocess, on a loopback port that the operating system assigns."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.waiting import wait_until

CLUSTER_KEY_OPTION = "--cluster-key=the-clusters-key"
STARTUP_TIMEOUT_SECONDS = 300  # A server may have to compile the kernels first.


@dataclass
class Server:
    process: subprocess.Popen
    data_directory: Path
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


def read_log_events(log_path):
    """Return the JSON events in `log_path` by message, without an incomplete last line."""
    lines = log_path.read_text().split("\n")[:-1]
    return {event["message"]: event for event in map(json.loads, lines)}


@contextmanager
def run_server(data_directory, log_path, *options, launcher=(), setup=None):
    """Yield a `Server` once it has logged that it is ready, and terminate it on exit.

    `launcher` is a command prefix, and `setup` is Python code that runs in the server first.
    """
    program = ["-c", f"{setup}\nimport spann.cli\nspann.cli.main()"] if setup else ["-m", "spann"]
    arguments = "serve", data_directory, "--port=0", *options
    command = [*launcher, sys.executable, "-P", *program, *arguments]
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(list(map(str, command)), stderr=log_file) as process,
    ):
        try:
            wait_until(
                lambda: process.poll() is not None or "ready" in read_log_events(log_path),
                STARTUP_TIMEOUT_SECONDS,
            )
            if process.returncode is not None:
                raise RuntimeError(f"the server exited with code {process.returncode}")
            port = read_log_events(log_path)["listening"]["port"]
        except BaseException as error:
            process.kill()
            error.add_note(f"{log_path} ends with:\n{log_path.read_text()[-2000:]}")
            raise
        try:
            yield Server(process, Path(data_directory), port)
        finally:
            process.terminate()
