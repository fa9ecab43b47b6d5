"""Writes a save's shard files."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from tensorquay.bundle import names
from tensorquay.bundle.index import Entry
from tensorquay.bundle.shards import Piece, Shard
from tensorquay_fs import ABSENT, Ability, Location
from tensorquay_fs.backend import Chunk
from tensorquay_fs.location import delete_files
from tensorquay_fs.transfer.background import Task
from tensorquay_fs.transfer.retry import best_effort
from tensorquay_fs.transfer.upload import FileWrite, write_files

T = TypeVar("T")


class _AfterLastByte:
    """Starts a call once all the shards' bytes have been through their checksums.

    A backend may ask for any range, in any order and more than once.
    """

    def __init__(self, shards: Iterable[Shard], call: Callable[[], None]) -> None:
        self.task: Task | None = None
        self._call, self._lock = call, threading.Lock()
        self._first_unread = {shard: 0 for shard in shards if shard.size}
        self._stops: dict[tuple[Shard, int], int] = {}

    def chunks(self, shard: Shard, start: int, stop: int) -> Iterator[Chunk]:
        yield from shard.chunks(start, stop)
        with self._lock:
            if (at := self._first_unread.pop(shard, None)) is None:
                return
            self._stops[shard, start] = stop
            while (shard, at) in self._stops:
                at = self._stops.pop((shard, at))
            if at < shard.size:
                self._first_unread[shard] = at
            elif not self._first_unread:
                self.task = Task(self._call)


def write_shards(
    prefix: Location,
    shards: Sequence[Sequence[Piece]],
    chosen: names.ShardNames,
    use: Callable[[list[tuple[Piece, Entry]]], T],
    early: bool = False,
) -> T:
    """Write shard files, overwriting none, and return what `use` makes of their entries.

    If either fails, the files are removed. With `early`, `use` may run on another thread, while
    the last bytes travel and the files are closed.
    """
    contents, results = dict(enumerate(map(Shard, shards), chosen.first)), []

    def use_entries() -> None:
        results.append(
            use([x for number, shard in contents.items() for x in shard.entries(number)])
        )

    ending = _AfterLastByte(contents.values(), use_entries)
    writes = [
        FileWrite(
            names.shard_file(prefix, number, chosen.total),
            shard.size,
            partial(ending.chunks, shard) if early else shard.chunks,
            expect=ABSENT if prefix.can(Ability.CREATE_IF_ABSENT) else None,
        )
        for number, shard in contents.items()
    ]
    with removed_on_failure(writes):
        try:
            write_files(writes)
        finally:
            if ending.task:
                ending.task.wait()
        if ending.task:
            ending.task.check()
        else:
            use_entries()
    return results[0]


@contextlib.contextmanager
def removed_on_failure(writes: Sequence[FileWrite]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with best_effort():
            delete_files([write.target for write in writes if write.committed])
        raise
