"""Background threads, for the warm-up and for build jobs, that are cancelled at shutdown."""

import threading
import time
from collections.abc import Callable


class BackgroundTasks:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._is_cancelled = False

    def start_task(self, task: Callable[[], None]) -> None:
        """Run `task` in a thread. It should call `exit_if_cancelled` regularly."""
        thread = threading.Thread(target=task, daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def exit_if_cancelled(self) -> None:
        """Unwind the calling task, which removes its temporary files."""
        if self._is_cancelled:
            raise SystemExit

    def cancel_tasks(self, timeout: float) -> bool:
        """Cancel every task, and return whether all have ended within `timeout` seconds."""
        self._is_cancelled, deadline = True, time.monotonic() + timeout
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        return not any(thread.is_alive() for thread in self._threads)
