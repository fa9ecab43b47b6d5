"""Runs tasks on threads that live as long as the job, so that a fork or an exit strands none."""

import contextvars
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorquay_fs.transfer.stopping import SIGNAL_SECONDS, StopSignal, check_stopped, stop_signals

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(
    function: Callable[[T], R], items: Sequence[T], workers: int, *, remote: bool = True
) -> list[R]:
    """Apply `function` to each item, starting them in order, at most `workers` at a time.

    The first failure, or Ctrl-C, stops the rest and is raised once no task is running, so that
    nothing touches the caller's buffers afterwards. The calling thread is one of the workers,
    unless `remote` tasks could stall the main thread, which has to handle signals.
    """
    if min(workers, len(items)) <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    failures: list[BaseException] = []
    pending = iter(range(len(items)))
    taking, stop = threading.Condition(), StopSignal()
    busy: set[int] = set()

    def work() -> None:
        stop_signals.set((*stop_signals.get(), stop))
        worker = threading.get_ident()
        try:
            while True:
                with taking:
                    busy.add(worker)
                    index = next(pending, None)
                if index is None:
                    return
                check_stopped()
                results[index] = function(items[index])
        except BaseException as error:
            # An interrupt outranks the failures that came before it.
            failures.insert(len(failures) if isinstance(error, Exception) else 0, error)
            stop.set()
        finally:
            with taking:
                busy.discard(worker)
                taking.notify()

    def is_over() -> bool:
        none_to_start = stop.is_set or not operator.length_hint(pending)
        return none_to_start and busy <= {threading.get_ident()}

    def wait() -> None:
        # Not `join`: before Python 3.13, an interrupted one takes its thread for finished.
        with taking:
            while not taking.wait_for(is_over, SIGNAL_SECONDS):
                pass

    takes_part = not remote or threading.current_thread() is not threading.main_thread()
    try:
        for _ in range(min(workers, len(items)) - takes_part):
            if not operator.length_hint(pending):  # Starting a thread can take longer than a task.
                break
            run = contextvars.copy_context().run
            try:
                threading.Thread(target=run, args=(work,), name="tensorquay", daemon=True).start()
            except RuntimeError:  # The interpreter is exiting, or the system has no more threads.
                takes_part = True
                break
        if takes_part:
            contextvars.copy_context().run(work)
        wait()
    except BaseException:
        stop.set()
        wait()
        raise
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # Breaks the cycle through the traceback, which holds the buffers.
    return results


def split(size: int, step: int) -> list[range]:
    """Cut `size` bytes into runs of `step`. The last may be shorter."""
    return [range(start, min(start + step, size)) for start in range(0, size, step)]
