"""Makes small reads of a remote file fast, by fetching in parallel what will be wanted next."""

import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorquay_fs import errors, system
from tensorquay_fs.backend import MIB
from tensorquay_fs.location import Location
from tensorquay_fs.transfer.background import Task
from tensorquay_fs.transfer.download import OpenFile
from tensorquay_fs.transfer.parallel import split
from tensorquay_fs.transfer.retry import persistently

LEAST_FETCH = MIB // 4
_FILE_BUDGET = 96 * MIB
_PROCESS_BUDGET = 128 * MIB
_BUFFER_SIZE = 1 << 16
_FIRST_WINDOW = 2 * MIB
_MOST_BLOCKS = 24
_LEAST_STEP = 2 * MIB
_WINDOW_PER_BYTE_READ = 8  # Bounds what is fetched in vain, when the reader stops or jumps.

_windows: dict[int, int] = {}
"""How far each open file reads ahead, by its `id`."""
system.after_fork(_windows.clear)


class _Block(NamedTuple):
    start: int
    stop: int
    data: memoryview
    task: Task | None


def _fetch(file: OpenFile, offset: int, out: memoryview) -> None:
    with file.cursor(offset, len(out)) as cursor:
        for span in split(len(out), MIB):  # Each fill notices a cancellation.
            cursor.fill(out[span.start : span.stop])


class ReadAhead:
    """One version of a file, open for reads of any size at any offset. Thread-safe.

    While reads follow one another, a window of blocks is fetched ahead of them. It grows only when
    the reader had to wait, and closes at a jump. Large reads go straight to the caller's memory.
    """

    def __init__(self, source: Location) -> None:
        self._blocks: list[_Block] = []
        self._tasks: list[Task] = []
        self._lock, self._process = threading.Lock(), os.getpid()
        self._spare: list[memoryview] = []
        self._fetched_to = self._streak = self._reads_under_way = 0
        backend = source.backend
        reader, started = persistently(
            "open", source.url, backend.open_start, source.path, LEAST_FETCH
        )
        self.file = OpenFile(source.url, reader, backend.limits)
        self.size = self.file.size
        # Fetching a small file takes less time than starting a thread for it.
        if started is not None or (backend.limits.remote and 0 < self.size <= LEAST_FETCH):
            first = memoryview(bytearray(min(self.size, LEAST_FETCH)))
            with self.file.cursor(0, len(first), started) as cursor:
                cursor.fill(first)
            self._blocks, self._fetched_to = [_Block(0, len(first), first, None)], len(first)

    def read_into(self, offset: int, out: memoryview) -> int:
        """Fill `out` as far as the file reaches, and return how many bytes that was."""
        stop = min(offset + len(out), self.size)
        if stop <= offset:
            return 0
        if not self.file.limits.remote:
            self.file.read_into(offset, out[: stop - offset])
            return stop - offset
        blocks = self._plan(offset, stop)
        try:
            self._gather(blocks, offset, stop, out)
        finally:
            with self._lock:
                self._reads_under_way -= 1
        return stop - offset

    def close(self) -> None:
        for task in self._cancel():
            task.wait()
        self.file.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then this module's names may be gone.
            self._cancel()

    def _cancel(self) -> list[Task]:
        _windows.pop(id(self), None)
        tasks = self._tasks if self._process == os.getpid() else []
        self._blocks, self._tasks, self._spare = [], [], []
        for task in tasks:
            task.cancel()
        return tasks

    def _plan(self, offset: int, stop: int) -> list[_Block]:
        """Start the fetches that this read calls for, and return the blocks that overlap it."""
        if self._process != os.getpid():  # The threads that were fetching stayed in the parent.
            self._cancel()
            self._lock, self._process = threading.Lock(), os.getpid()
        with self._lock:
            held_from = self._blocks[0].start if self._blocks else self._fetched_to
            if not held_from <= offset <= self._fetched_to:
                self._blocks, self._fetched_to, self._streak = [], offset, 0
                _windows.pop(id(self), None)
            while self._blocks and self._blocks[0].stop <= offset:
                used = self._blocks.pop(0)
                # Fresh memory costs about as much as receiving into it.
                if used.task and used.task.done and not self._reads_under_way:
                    self._spare.append(used.data)
            missing = stop - self._fetched_to
            late = any(b.start < stop and b.task and not b.task.done for b in self._blocks)
            if self._streak and (missing > 0 or late):
                self._widen()
            self._streak += stop - offset
            if missing >= LEAST_FETCH:
                self._fetched_to = stop
            window = _windows.get(id(self), 0)
            step = max(window // min(self.file.limits.concurrency, _MOST_BLOCKS), _LEAST_STEP)
            step = min(step, window // 2)
            if not window and 0 < missing < LEAST_FETCH:
                self._fetch_next(LEAST_FETCH)
            # A block is added as one is used up, so that it gets that one's memory.
            while window and self._fetched_to < self.size and self._has_room(stop, window, step):
                self._fetch_next(step)
            self._spare.clear()
            self._reads_under_way += 1
            return [block for block in self._blocks if block.start < stop]

    def _has_room(self, stop: int, window: int, step: int) -> bool:
        held = sum(len(block.data) for block in self._blocks)
        return self._fetched_to <= stop or held + step <= window

    def _widen(self) -> None:
        window = _windows.pop(id(self), 0)
        others = list(_windows.values())
        share = min(_PROCESS_BUDGET // (len(others) + 1), _PROCESS_BUDGET - sum(others))
        wanted = min(max(4 * window, _FIRST_WINDOW), _WINDOW_PER_BYTE_READ * self._streak)
        if wanted >= MIB:
            _windows[id(self)] = max(min(wanted, share, _FILE_BUDGET), MIB)

    def _fetch_next(self, size: int) -> None:
        start, stop = self._fetched_to, min(self._fetched_to + size, self.size)
        if start < stop:
            data = self._spare.pop() if self._spare else None
            if data is None or len(data) != stop - start:
                data = memoryview(bytearray(stop - start))
            task = Task(_fetch, self.file, start, data)
            self._tasks = [*(other for other in self._tasks if not other.done), task]
            self._blocks.append(_Block(start, stop, data, task))
            self._fetched_to = stop

    def _gather(self, blocks: list[_Block], offset: int, stop: int, out: memoryview) -> None:
        position = offset
        # What no block holds comes first, as the blocks arrive meanwhile.
        for start, end in [*(block[:2] for block in blocks), (stop, stop)]:
            if position < start:
                self.file.read_into(position, out[position - offset : start - offset])
            position = end
        for block in blocks:
            self._wait_for(block)
            start, end = max(block.start, offset), min(block.stop, stop)
            out[start - offset : end - offset] = block.data[start - block.start : end - block.start]

    def _wait_for(self, block: _Block) -> None:
        try:
            if block.task:
                block.task.check()
        except Exception:
            with self._lock:  # So that reading again asks the store again.
                self._blocks, self._fetched_to = [], -1
            raise


class _RawFile(io.RawIOBase):
    def __init__(self, source: Location) -> None:
        self._source, self._position = ReadAhead(source), 0
        self.size = self._source.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, out: Any, /) -> int:
        count = self._source.read_into(self._position, memoryview(out).cast("B"))
        self._position += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise errors.InvalidArgumentError(f"cannot seek to byte {position}")
        self._position = position
        return position

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._source.close()

    def __del__(self) -> None:
        """Leave it to `ReadAhead`, which does not wait for its fetches in a finalizer."""


class BufferedFile(io.BufferedReader):
    """A `ReadAhead` as a Python file."""

    def __init__(self, source: Location) -> None:
        raw = _RawFile(source)
        super().__init__(raw, _BUFFER_SIZE)
        self.size = raw.size

    def read(self, size: int | None = -1, /) -> bytes:
        # Given the exact size, the base class has the result filled in place, in parallel.
        return super().read(self.available(size))

    def available(self, size: int | None) -> int:
        """Return how many bytes `read(size)` would give."""
        left = max(self.size - self.tell(), 0)
        return left if size is None or size < 0 else min(size, left)

    def __del__(self) -> None:
        """As in `_RawFile`."""
