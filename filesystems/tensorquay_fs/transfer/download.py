"""Reading ranges of a file into the caller's buffers."""

import contextlib
from collections.abc import Sequence
from types import TracebackType
from typing import Self

from tensorquay_fs import errors, system
from tensorquay_fs.backend import MIB, Limits, Reader, Stream
from tensorquay_fs.transfer import retry
from tensorquay_fs.transfer.parallel import parallel_map, split
from tensorquay_fs.transfer.stopping import check_stopped

_LARGEST_GAP = MIB
_REQUESTS_PER_WORKER = 4
_OWN_MAPPING = 32 * MIB  # Allocators give a buffer of this size fresh pages.

_large_reads: dict[int, int] = {}
"""The sizes of those under way. Together they fill the link with fewer and larger requests."""
system.after_fork(_large_reads.clear)


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


class RangeCursor(_Closing):
    """Reads one range from start to end with one request, resuming where that breaks off."""

    def __init__(self, url: str, reader: Reader, span: range, stream: Stream | None) -> None:
        self._url, self._reader, self._stream = url, reader, stream
        self._position, self._stop = span.start, span.stop

    def fill(self, out: memoryview) -> None:
        """Fill all of `out` with the next bytes, or raise. Keeps no reference to `out`."""
        assert self._position + len(out) <= self._stop
        check_stopped()
        backoff = None
        while out:
            try:
                if self._stream is None:
                    self._stream = self._reader.stream(self._position, self._stop - self._position)
                count = self._stream.readinto(out)
                if not count:
                    raise errors.UnavailableError(f"the data broke off at byte {self._position}")
            except (OSError, errors.OpError) as error:
                self.close()
                backoff = backoff or retry.Backoff()
                backoff.wait_or_raise(retry.translate(error, "read", self._url))
            else:
                self._position += count
                out, backoff = out[count:], None

    def skip_to(self, offset: int, scratch: memoryview) -> None:
        """Read on to `offset` in the file, through `scratch`."""
        while self._position < offset:
            self.fill(scratch[: offset - self._position])

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with contextlib.suppress(OSError):
                stream.close()


class OpenFile(_Closing):
    """A file open for ranged reads. Thread-safe."""

    def __init__(self, url: str, reader: Reader, limits: Limits) -> None:
        self.url, self.limits = url, limits
        self.stat, self.size = reader.stat, reader.stat.size
        self._reader = reader

    def cursor(self, offset: int, size: int, started: Stream | None = None) -> RangeCursor:
        """Return a cursor over a range. `started` is a stream that is already on its way."""
        if not 0 <= offset <= offset + size <= self.size:
            raise errors.OutOfRangeError(
                f"bytes {offset} to {offset + size} lie outside {self.url!r} ({self.size} bytes)"
            )
        return RangeCursor(self.url, self._reader, range(offset, offset + size), started)

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, in parallel if it is large, or raise."""

        def read(span: range) -> None:
            with self.cursor(offset + span.start, len(span)) as cursor:
                cursor.fill(out[span.start : span.stop])

        if len(out) <= self.limits.min_read_size:
            if out:
                read(range(len(out)))
            return
        if len(out) >= _OWN_MAPPING:
            system.prefer_huge_pages(out)
        _large_reads[id(read)] = len(out)
        try:
            spans = split(len(out), read_size(sum(list(_large_reads.values())), self.limits))
            parallel_map(read, spans, self.limits.concurrency, remote=self.limits.remote)
        finally:
            _large_reads.pop(id(read), None)

    def close(self) -> None:
        self._reader.close()


def read_size(total: int, limits: Limits) -> int:
    """Choose how much one request should read, so that `total` bytes keep all workers busy."""
    return max(limits.min_read_size, min(limits.read_size, -(-total // limits.concurrency)))


def plan_reads(
    starts: Sequence[int], stops: Sequence[int], total: int, limits: Limits
) -> list[range]:
    """Group one file's spans, sorted by start, into requests. Returns runs of their indices.

    `total` is the size of the whole transfer, over all its files.

    Touching spans share a request. Unwanted bytes between two are fetched only where there would
    otherwise be too many requests, smallest gaps first.
    """
    if not starts:
        return []
    most = read_size(total, limits)
    gaps = sorted(start - stop for start, stop in zip(starts[1:], stops, strict=False))
    affordable = limits.concurrency * _REQUESTS_PER_WORKER
    bridged = min(max(gaps[-affordable], 0), _LARGEST_GAP) if len(gaps) >= affordable else 0
    requests, first = [], 0
    for index in range(1, len(starts)):
        gap = starts[index] - stops[index - 1]
        if not 0 <= gap <= bridged or stops[index] - starts[first] > most:
            requests.append(range(first, index))
            first = index
    return [*requests, range(first, len(starts))]
