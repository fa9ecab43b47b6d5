"""Writes one checkpoint from many processes: each its own shards, and rank 0 the index."""

import itertools
from collections.abc import Sequence
from typing import Any

from tensorquay.bundle import names
from tensorquay.bundle.commit import Save
from tensorquay.bundle.index import Entry
from tensorquay.bundle.names import ShardNames
from tensorquay.bundle.shard_files import write_shards
from tensorquay.bundle.shards import Piece, gather_entries
from tensorquay.bundle.sources import StringSource
from tensorquay.hosts.claiming import as_box, as_extents
from tensorquay.hosts.group import Meeting
from tensorquay_core import dtypes
from tensorquay_fs import Location, errors
from tensorquay_fs.location import delete_files
from tensorquay_fs.transfer.parallel import parallel_map
from tensorquay_fs.transfer.retry import best_effort

_ELSEWHERE = StringSource([], (0,))
"""Stands for the source of a piece that has been written."""


def write_together(
    prefix: Location, shards: Sequence[Sequence[Piece]], description: bytes, meeting: Meeting
) -> None:
    """Like `write_checkpoint`, on every rank at once, each with the pieces that it claimed.

    The index is committed only after every rank has reported its files, so that the old checkpoint
    stands if one fails or dies. Only rank 0's `description` is used.
    """
    shards = [shard for shard in shards if shard]
    leader = _Leader(prefix, description)
    with meeting:
        chosen = meeting.ask((prefix.url, len(shards)), leader.begin)
        try:
            while chosen:
                try:
                    report = [
                        _encode(*x) for x in write_shards(prefix, shards, ShardNames(*chosen), list)
                    ]
                except errors.AlreadyExistsError:
                    report = None
                chosen = meeting.ask(report, leader.finish)
        except errors.OpError as error:
            leader.abandon(error)
            raise


class _Leader:
    """Rank 0's part. On the other ranks it never begins."""

    def __init__(self, prefix: Location, description: bytes) -> None:
        self._prefix, self._description = prefix, description
        self._uncommitted: Save | None = None
        self._counts: Sequence[int] = ()
        self._chosen = ShardNames(0, 0)
        self._retried = False

    def begin(self, messages: list[Any]) -> list[ShardNames]:
        urls, self._counts = zip(*messages, strict=True)
        for rank, url in enumerate(urls):
            if url != urls[0]:
                raise errors.InvalidArgumentError(
                    f"rank 0 is saving to {urls[0]!r}, but rank {rank} to {url!r}"
                )
        self._uncommitted = Save(self._prefix)
        return self._deal_names(self._uncommitted, usual=True)

    def finish(self, reports: list[Any]) -> Sequence[ShardNames | None]:
        """Commit or, if a name turned out to be taken, deal out others."""
        save = self._uncommitted
        assert save
        if None in reports:
            if self._retried or save.overtaken():
                raise errors.AlreadyExistsError(f"another writer is using {self._prefix.url!r}")
            # Another writer took the usual names. What it leaves, and we, the next save sweeps.
            self._retried = True
            return self._deal_names(save, usual=False)
        entries = _gather([row for report in reports for row in report])
        if not self._prefix.backend.limits.remote:
            self._check_shared()
        save.prepare(entries, self._chosen.total, self._description)
        self._uncommitted = None
        save.commit(self._numbers())
        return [None] * len(reports)

    def abandon(self, error: errors.OpError) -> None:
        """Remove what can no longer be committed, and blame a faster writer if there was one."""
        if (save := self._uncommitted) is not None:
            if self._chosen.total > sum(self._counts):  # The usual names may be another writer's.
                with best_effort():
                    delete_files(self._files())
            if save.overtaken():
                save.fail(error)

    def _deal_names(self, save: Save, usual: bool) -> list[ShardNames]:
        self._chosen = first, total = save.shard_names(sum(self._counts), usual)
        starts = itertools.accumulate(self._counts[:-1], initial=first)
        return [ShardNames(start, total) for start in starts]

    def _numbers(self) -> range:
        return range(self._chosen.first, self._chosen.first + sum(self._counts))

    def _files(self) -> list[Location]:
        return [names.shard_file(self._prefix, n, self._chosen.total) for n in self._numbers()]

    def _check_shared(self) -> None:
        """A path may name a different disk on each host."""
        files = self._files()
        found = parallel_map(Location.find, files, self._prefix.backend.limits.concurrency)
        if None in found:
            raise errors.FailedPreconditionError(
                f"rank 0 cannot see {files[found.index(None)].url!r}, which another rank wrote. "
                "Save to a store that all hosts share"
            )


def _encode(piece: Piece, entry: Entry) -> list[Any]:
    place = entry.shard, entry.offset, entry.size, entry.crc
    tensor = entry.dtype.name, entry.shape, place, entry.block_crcs.hex()
    return [piece.key, as_extents(piece.box), piece.full_shape, *tensor]


def _gather(rows: Sequence[list[Any]]) -> dict[str, Entry]:
    stored = []
    for key, extents, full_shape, dtype, shape, place, block_crcs in rows:
        entry = Entry(dtypes.as_dtype(dtype), tuple(shape), *place)
        entry.block_crcs = bytes.fromhex(block_crcs)
        box = None if extents is None else as_box(extents)
        stored.append((Piece(key, _ELSEWHERE, box, tuple(full_shape)), entry))
    return gather_entries(stored)
