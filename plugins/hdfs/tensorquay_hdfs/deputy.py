"""hdfs-native waits for a NameNode without limit and deaf to Ctrl-C, so other threads call it."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

Outcome: TypeAlias = tuple[Any, BaseException | None]
_Inbox: TypeAlias = "queue.SimpleQueue[Callable[[], Any] | None]"

_MOST_IDLE = 64


def _attempt(call: Callable[[], Any]) -> Outcome:
    try:
        return call(), None
    except BaseException as error:  # A Rust panic is no `Exception`.
        return None, error


def _serve(inbox: _Inbox, outbox: "queue.SimpleQueue[Outcome]") -> None:
    while call := inbox.get():
        outbox.put(_attempt(call))
        del call  # It may hold the last reference to a file.


class _Deputy:
    """A thread that ends with this object, and never delays an exit."""

    def __init__(self) -> None:
        self.inbox: _Inbox = queue.SimpleQueue()
        self.outbox: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        weakref.finalize(self, self.inbox.put, None).atexit = False
        threading.Thread(
            target=_serve, args=(self.inbox, self.outbox), name="tensorquay-hdfs", daemon=True
        ).start()


class Deputies:
    """Thread-safe, for one process."""

    def __init__(self) -> None:
        self._idle: list[_Deputy] = []

    def run(self, call: Callable[[], Any], seconds: float) -> Outcome | None:
        """Return the call's result and its exception, or `None` if time ran out."""
        try:
            deputy = self._take()
        except RuntimeError:  # The interpreter is exiting, or the system has no more threads.
            return _attempt(call)
        deputy.inbox.put(call)
        try:
            outcome = deputy.outbox.get(timeout=seconds)
        except queue.Empty:
            return None
        if len(self._idle) < _MOST_IDLE:  # One that is still busy never gets here.
            self._idle.append(deputy)
        return outcome

    def _take(self) -> _Deputy:
        try:
            return self._idle.pop()
        except IndexError:
            return _Deputy()
