"""Ends work whose result is no longer wanted, after a failure elsewhere or Ctrl-C."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tensorquay_fs import errors

SIGNAL_SECONDS = 0.2
"""The longest single wait. A signal that comes just before a blocking call does not end it."""


class StopSignal:
    def __init__(self) -> None:
        self.is_set = False
        self.wakers: set[Callable[[], object]] = set()

    def set(self) -> None:
        self.is_set = True
        for wake in self.wakers.copy():
            with contextlib.suppress(OSError):
                wake()


stop_signals: ContextVar[tuple[StopSignal, ...]] = ContextVar("stop_signals", default=())
"""One for each job that the running code is part of."""


def check_stopped() -> None:
    for signal in stop_signals.get():
        if signal.is_set:
            raise errors.CancelledError("another part of the transfer failed or was interrupted")


@contextlib.contextmanager
def woken_by(wake: Callable[[], object]) -> Iterator[None]:
    """Around a call that can block: if the job stops meanwhile, its thread calls `wake`."""
    signals = stop_signals.get()
    try:
        for signal in signals:
            signal.wakers.add(wake)
        check_stopped()
        yield
    finally:
        for signal in signals:
            signal.wakers.discard(wake)
