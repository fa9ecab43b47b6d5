"""The one layer that retries, and that gives a backend's errors our types and their URL."""

import errno
import math
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tensorquay_fs import errors
from tensorquay_fs.masking import masked
from tensorquay_fs.transfer.stopping import check_stopped, stop_signals

T = TypeVar("T")

TRANSIENT = (errors.UnavailableError, errors.DeadlineExceededError)
DEFAULT_RETRY_SECONDS = 30.0
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 4.0
CLEAN_UP_SECONDS = 2.0
_LOOKING = ("find", "list", "open", "read")

changes = 0
"""Goes up whenever a store may have changed something for this process."""
_patience: ContextVar[float] = ContextVar("patience", default=math.inf)
_jitter = random.SystemRandom()  # Leaves a training job's seeded generator alone.

_BY_TYPE: dict[type[OSError], type[errors.OpError]] = {
    FileNotFoundError: errors.NotFoundError,
    FileExistsError: errors.AlreadyExistsError,
    PermissionError: errors.PermissionDeniedError,
    IsADirectoryError: errors.FailedPreconditionError,
    NotADirectoryError: errors.FailedPreconditionError,
    TimeoutError: errors.DeadlineExceededError,
    ConnectionError: errors.UnavailableError,
}
_BY_ERRNO: dict[int | None, type[errors.OpError]] = {
    errno.EROFS: errors.PermissionDeniedError,
    errno.ENOSPC: errors.ResourceExhaustedError,
    errno.EDQUOT: errors.ResourceExhaustedError,
    errno.EFBIG: errors.ResourceExhaustedError,
    errno.EMFILE: errors.ResourceExhaustedError,
    errno.ENOTEMPTY: errors.FailedPreconditionError,
    errno.ELOOP: errors.FailedPreconditionError,
    errno.EINVAL: errors.InvalidArgumentError,
    errno.ENAMETOOLONG: errors.InvalidArgumentError,
    errno.EXDEV: errors.UnimplementedError,
    errno.EHOSTUNREACH: errors.UnavailableError,
    errno.ENETUNREACH: errors.UnavailableError,
}


def translate(error: OSError | errors.OpError, action: str, url: str) -> errors.OpError:
    """Return `error` as one of ours that says what was being done, and to what."""
    if isinstance(error, errors.OpError):
        if error.url is not None:  # It came from the other end of a copy, and names that.
            return error
        kind, reason = type(error), str(error)
    else:
        by_type = (ours for builtin, ours in _BY_TYPE.items() if isinstance(error, builtin))
        kind = next(by_type, _BY_ERRNO.get(error.errno, errors.UnknownError))
        reason = error.strerror or str(error) or type(error).__name__
    result = kind(f"cannot {action} {url!r}: {reason}")
    result.url = masked(url)
    result.__cause__ = error if result.url == url else None  # A client's error can quote the URL.
    return result


def retry_seconds() -> float:
    """How long after its first failure a request may still be tried again."""
    text = os.environ.get("TENSORQUAY_RETRY_SECONDS", "").strip()
    try:
        seconds = float(text or DEFAULT_RETRY_SECONDS)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise errors.InvalidArgumentError(
            f"TENSORQUAY_RETRY_SECONDS must be a number of seconds, not {text!r}"
        )
    return min(seconds, _patience.get())


class Backoff:
    """Paces the tries of one request."""

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._delay = _FIRST_DELAY

    def wait_or_raise(self, error: errors.OpError) -> None:
        """Sleep before the next try, or raise `error` if there should be none."""
        if not isinstance(error, TRANSIENT) or error.retried:
            try:
                raise error
            finally:
                del error  # A cycle through the traceback would keep every caller's locals alive.
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + retry_seconds()
        if now >= self._deadline:
            error.retried = True
            raise error
        wake = min(now + self._delay * _jitter.uniform(0.5, 1), self._deadline)
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
        while (left := wake - time.monotonic()) > 0:
            check_stopped()
            time.sleep(min(left, 0.1))


def _count(action: str) -> None:
    global changes
    changes += action not in _LOOKING


def once(action: str, url: str, request: Callable[..., T], *arguments: object) -> T:
    """Make a request that must not be repeated."""
    try:
        return request(*arguments)
    except (OSError, errors.OpError) as error:
        failure = translate(error, action, url)
    finally:
        _count(action)
    raise failure


def persistently(action: str, url: str, request: Callable[..., T], *arguments: object) -> T:
    """Make a request, and again after each passing failure until `retry_seconds` are up."""
    backoff = None
    while True:
        try:
            return request(*arguments)
        except (OSError, errors.OpError) as error:
            backoff = backoff or Backoff()
            backoff.wait_or_raise(translate(error, action, url))
        finally:
            _count(action)


@contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Retry the requests in the block for no longer than this."""
    token = _patience.set(seconds)
    try:
        yield
    finally:
        _patience.reset(token)


@contextmanager
def best_effort() -> Iterator[None]:
    """Run clean-up: retry only briefly, and let no failure hide the outcome of the real work."""
    signals = stop_signals.set(())
    try:
        with patience(CLEAN_UP_SECONDS):
            yield
    except errors.OpError:
        pass
    finally:
        stop_signals.reset(signals)
