"""Runs one request while the caller goes on, for reading ahead and writing behind."""

import atexit
import contextvars
import threading
import time
from collections.abc import Callable
from functools import partial

from tensorquay_fs import system
from tensorquay_fs.transfer.stopping import SIGNAL_SECONDS, StopSignal, stop_signals

_EXIT_SECONDS = 5.0
_running: set["Task"] = set()


class Task:
    """A call on a thread of its own, started at once. It does not survive a fork."""

    def __init__(self, function: Callable[..., None], *arguments: object) -> None:
        self._stop, self._done = StopSignal(), threading.Event()
        self._failure: BaseException | None = None
        # A fresh context: the task outlives the call that started it, and that call's job.
        run = partial(contextvars.Context().run, self._run, function, arguments)
        _running.add(self)
        try:
            threading.Thread(target=run, name="tensorquay", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting, or the system has no more threads.
            run()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def cancel(self) -> None:
        """Ask the call to stop at its next check."""
        self._stop.set()

    def wait(self, seconds: float | None = None) -> None:
        if seconds is not None:
            self._done.wait(seconds)
            return
        while not self._done.wait(SIGNAL_SECONDS):
            pass

    def check(self) -> None:
        """Wait for the call, and raise what it raised."""
        self.wait()
        if self._failure:
            raise self._failure

    def _run(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        stop_signals.set((self._stop,))
        try:
            function(*arguments)
        except BaseException as error:
            self._failure = error
        finally:
            _running.discard(self)
            self._done.set()


@atexit.register
def _let_tasks_end() -> None:
    # A thread that is inside a native client when the interpreter ends can abort the process.
    deadline = time.monotonic() + _EXIT_SECONDS
    for task in _running.copy():
        task.wait(max(deadline - time.monotonic(), 0))


system.after_fork(_running.clear)
