"""Copying files: within the store where it can, and otherwise in parallel through memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import NamedTuple

from tensorquay_fs.backend import MIB, Ability, Stat
from tensorquay_fs.location import Location
from tensorquay_fs.transfer import progress
from tensorquay_fs.transfer.parallel import parallel_map, split
from tensorquay_fs.transfer.read_ahead import LEAST_FETCH, ReadAhead
from tensorquay_fs.transfer.retry import persistently
from tensorquay_fs.transfer.upload import FileWrite

_WORKERS_PER_LARGE_FILE = 4


class Copy(NamedTuple):
    source: Location
    stat: Stat
    """Of the source."""
    target: Location
    expect: str | None = None
    """As for `FileWrite`. A copy within the store does not check it."""


Watcher = Callable[[Copy], AbstractContextManager[object]]
"""Is entered around each copy, on the thread that makes it."""


def copy_files(copies: Sequence[Copy], around: Watcher = nullcontext) -> None:
    """Copy files from one store to one store. Each arrives as one whole version, or not at all."""
    if not copies:
        return
    ends = (copies[0].source.backend.limits, copies[0].target.backend.limits)
    workers = max(limits.concurrency for limits in ends)
    progress.report(planned=sum(copy.stat.size for copy in copies))

    def copy_all(group: list[Copy], at_once: int) -> None:
        at_once = max(min(at_once, len(group)), 1)

        def watched(copy: Copy) -> None:
            with around(copy):
                _copy(copy, workers // at_once)

        parallel_map(watched, group, at_once, remote=any(limits.remote for limits in ends))

    small = [copy for copy in copies if copy.stat.size < LEAST_FETCH]
    others = [copy for copy in copies if copy.stat.size >= LEAST_FETCH]
    large = [copy for copy in others if copy.stat.size > ends[1].part_size]
    # Small files last, as they tend to be the indexes that point to the others.
    copy_all(large, workers // _WORKERS_PER_LARGE_FILE)
    copy_all([copy for copy in others if copy.stat.size <= ends[1].part_size], workers)
    with copies[0].target.backend.batch([copy.target.path for copy in small]):
        copy_all(small, max(limits.small_workers for limits in ends))


def _copy(copy: Copy, workers: int) -> None:
    source, stat, target, expect = copy
    if source.backend is target.backend and source.path == target.path:
        progress.report(done=stat.size)
    elif source.backend is target.backend and source.can(Ability.COPY):
        persistently(f"copy {source.url!r} to", target.url, source.backend.copy, stat, target.path)
        progress.report(done=stat.size)
    else:
        with closing(ReadAhead(source)) as reader:
            in_parallel = reader.size > LEAST_FETCH and target.can(Ability.PARALLEL_PARTS)
            chunks = partial(_own_request if in_parallel else _in_sequence, reader)
            write = FileWrite(target, reader.size, chunks, expect=expect)
            try:
                parallel_map(lambda task: task(), write.tasks(reader.size), workers)
            finally:
                write.abort()


def _pieces(start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
    buffer = memoryview(bytearray(min(stop - start, MIB)))
    return ((start + span.start, buffer[: len(span)]) for span in split(stop - start, MIB))


def _own_request(reader: ReadAhead, start: int, stop: int) -> Iterator[memoryview]:
    with reader.file.cursor(start, stop - start) as cursor:
        for _, piece in _pieces(start, stop):
            cursor.fill(piece)
            yield piece


def _in_sequence(reader: ReadAhead, start: int, stop: int) -> Iterator[memoryview]:
    for offset, piece in _pieces(start, stop):
        reader.read_into(offset, piece)
        yield piece
