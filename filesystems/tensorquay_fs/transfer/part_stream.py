"""Cuts a stream of unknown length into parts, and sends them in the background."""

import contextlib
import dataclasses
import mmap
import queue
from collections.abc import Callable, Iterator
from functools import partial

from tensorquay_fs.backend import MIB, Ability, Limits, Part, Stat
from tensorquay_fs.location import Location
from tensorquay_fs.transfer import retry
from tensorquay_fs.transfer.background import Task
from tensorquay_fs.transfer.stopping import SIGNAL_SECONDS

BUDGET = 128 * MIB
_FRUGAL_BUDGET = 36 * MIB
_FRUGAL_PART_SIZE = 10 * MIB  # Streams start at half of it.
_DOUBLINGS = 10
# Smaller ones would each cost a system call, and a larger one would stay whole for its last part.
_WORTH_KEEPING = range(MIB // 4, 32 * MIB + 1)


def streamed_part_size(number: int, limits: Limits) -> int:
    """Start small, and double after each tenth of the parts allowed: 8 TiB fit in S3's 10,000."""
    first = max(limits.part_size // 2, limits.min_part_size)
    return min(first << number // max(limits.max_parts // _DOUBLINGS, 1), limits.max_part_size)


class _Draft:
    """The bytes of one part: copied into `buffer`, but for those that cannot change."""

    def __init__(self, capacity: int, buffer: memoryview | None) -> None:
        self.capacity, self.size = capacity, 0
        self.buffer = buffer if buffer and len(buffer) == capacity else None
        self._pieces: list[memoryview] = []
        self._copied = self._listed = 0

    def copy(self, data: memoryview) -> None:
        if self.buffer is None:  # Mapped, so that only the pages that get used cost anything.
            self.buffer = memoryview(mmap.mmap(-1, self.capacity, access=mmap.ACCESS_COPY))
        self.buffer[self._copied : self._copied + len(data)] = data
        self._copied, self.size = self._copied + len(data), self.size + len(data)

    def keep(self, data: memoryview) -> None:
        self._list_copied()
        self._pieces.append(data)
        self.size += len(data)

    def finish(self, number: int, offset: int) -> Part:
        self._list_copied()
        return Part(number, offset, self.size, partial(self._chunks, offset))

    def _list_copied(self) -> None:
        if self.buffer and self._listed < self._copied:
            self._pieces.append(self.buffer[self._listed : self._copied])
            self._listed = self._copied

    def _chunks(self, position: int, start: int, stop: int) -> Iterator[memoryview]:
        for piece in self._pieces:
            if chunk := piece[max(start - position, 0) : max(stop - position, 0)]:
                yield chunk
            position += len(piece)


class PartStream:
    """One upload. The buffers of parts that have arrived are used again."""

    def __init__(self, target: Location, expect: str | None, frugal: bool) -> None:
        self._url, self._limits, self._frugal = target.url, target.backend.limits, frugal
        if frugal:
            least = min(self._limits.part_size, _FRUGAL_PART_SIZE)
            self._limits = dataclasses.replace(self._limits, part_size=least)
        self._parallel = target.can(Ability.PARALLEL_PARTS)
        self._upload = retry.persistently(
            "write", self._url, target.backend.create, target.path, None, expect
        )
        self._sending: dict[int, tuple[Task, memoryview | None]] = {}
        self._ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._draft: _Draft | None = None
        self._number = self._offset = 0

    def start_from(self, source: Stat) -> None:
        """Have the store fill the first parts from a file of at least `min_part_size`."""
        count = -(-source.size // self._limits.max_part_size)
        for number in range(count):
            span = range(source.size * number // count, source.size * (number + 1) // count)
            self._start(None, len(span), self._upload.write_from, number, source, span)

    def write(self, data: memoryview) -> None:
        keep = (
            len(data) in _WORTH_KEEPING and type(data.obj) is bytes and len(data.obj) == len(data)
        )
        while data:
            draft = self._draft = self._draft or self._next_draft()
            room = draft.capacity - draft.size
            (draft.keep if keep else draft.copy)(data[:room])
            data = data[room:]
            if draft.size == draft.capacity:
                self._send_draft()

    def commit(self) -> None:
        self._send_draft()
        while self._sending:
            self._collect()
        retry.persistently("write", self._url, self._upload.commit)

    def abort(self) -> None:
        for task, _ in self._sending.values():
            task.cancel()
        for task, _ in self._sending.values():  # A part that came after the abort could stay.
            task.wait()
        with retry.best_effort():
            retry.persistently("abort", self._url, self._upload.abort)

    def _next_draft(self) -> _Draft:
        size = streamed_part_size(self._number, self._limits)
        budget = min(max(_FRUGAL_BUDGET, self._offset // 2), BUDGET) if self._frugal else BUDGET
        most = max(min(self._limits.concurrency, budget // size - 1), 1)
        spare = None
        while len(self._sending) > most or not (spare or self._ended.empty()):
            spare = self._collect() or spare
        return _Draft(size, spare)

    def _collect(self) -> memoryview | None:
        """Wait for whichever part ends next, and return its buffer."""
        number = None
        while number is None:
            with contextlib.suppress(queue.Empty):
                number = self._ended.get(timeout=SIGNAL_SECONDS)
        task, buffer = self._sending.pop(number)
        task.check()
        return buffer

    def _send_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            part = draft.finish(self._number, self._offset)
            self._start(draft.buffer, draft.size, self._upload.write, part)

    def _start(
        self, buffer: memoryview | None, size: int, send: Callable[..., None], *arguments: object
    ) -> None:
        if not self._parallel and (previous := self._sending.get(self._number - 1)):
            previous[0].check()
        attempt = retry.persistently if self._parallel else retry.once
        url, ended, number = self._url, self._ended, self._number

        def run() -> None:
            try:
                attempt("write", url, send, *arguments)
            finally:
                ended.put(number)

        self._sending[number] = Task(run), buffer
        self._number, self._offset = number + 1, self._offset + size
