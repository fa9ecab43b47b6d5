"""Replaces the checkpoint at a prefix so that a crash leaves the old one or the new, whole.

Shards go to names that nothing uses. The index is then replaced in one step, and only if it is
still the version that the save started from. That fences out every writer that started earlier,
so whatever else was there before the commit is garbage after it.
"""

import os
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from tensorquay.bundle import names
from tensorquay.bundle.index import MAX_INDEX_SIZE, Entry, Index
from tensorquay.bundle.names import INDEX_SUFFIX, MAX_SHARDS, ShardNames
from tensorquay.bundle.shard_files import write_shards
from tensorquay.bundle.shards import Piece, gather_entries
from tensorquay_fs import ABSENT, Ability, Location, OpenUpload, Stat, errors
from tensorquay_fs.location import delete_files
from tensorquay_fs.transfer import progress
from tensorquay_fs.transfer.parallel import parallel_map
from tensorquay_fs.transfer.retry import TRANSIENT, best_effort
from tensorquay_fs.transfer.upload import FileWrite, write_files

ABANDONED_AFTER_NS = 24 * 3600 * 10**9
"""Where a store cannot fence writers, a leftover this old is taken to have none."""
_LOST_RACE = (errors.AbortedError, errors.AlreadyExistsError)


def write_checkpoint(
    prefix: Location, shards: Sequence[Sequence[Piece]], description: bytes = b""
) -> None:
    """Write one file for each of `shards`, and commit them. Durable when it returns."""

    def write(usual: bool) -> ShardNames:
        chosen, remote = save.shard_names(len(shards), usual), prefix.backend.limits.remote

        def prepare(stored: list[tuple[Piece, Entry]]) -> None:
            save.prepare(gather_entries(stored), chosen.total, description)
            if remote:
                save.send_ahead()

        try:
            write_shards(prefix, shards, chosen, prepare, early=remote)
        except BaseException:
            save.discard()
            raise
        return chosen

    save = Save(prefix)
    try:
        try:
            chosen = write(usual=True)
        except errors.AlreadyExistsError:
            if save.overtaken():
                raise
            # Another writer took the usual names, and may yet die without committing.
            chosen = write(usual=False)
    except errors.OpError as error:
        save.fail(error)
    save.commit(range(chosen.first, chosen.first + len(shards)))


class _Prepared(NamedTuple):
    contents: Index
    write: FileWrite


class Save:
    """One attempt to replace a checkpoint. It remembers what the prefix held when it began."""

    def __init__(self, prefix: Location) -> None:
        self._prefix, self._index_file = prefix, prefix + INDEX_SUFFIX
        self._old_index: Stat | None = None
        self._old_shards: list[Stat] = []
        self._old_uploads: list[OpenUpload] = []
        self._listed = False
        self._prepared: _Prepared | None = None
        prefix.parent.make_directories()
        parallel_map(lambda survey: survey(), [self._list_files, self._list_uploads], 2)

        self._expect: str | None = None
        if self._old_index is None:
            self._expect = ABSENT if prefix.can(Ability.CREATE_IF_ABSENT) else None
        elif prefix.can(Ability.REPLACE_IF_UNCHANGED):
            self._expect = self._old_index.version
        self._fenced = self._expect is not None and prefix.can(Ability.REPLACE_IF_UNCHANGED)

        # Where the listing cannot say what will be garbage, the old index does.
        self._replaced: list[Location] = []
        if self._old_index and not (self._fenced and self._listed) and (old := self._read_index()):
            if not prefix.can(Ability.ATOMIC_COMMIT):
                raise errors.FailedPreconditionError(
                    f"{prefix.url!r} holds a checkpoint, and this store cannot replace a file "
                    "atomically. Save to a new prefix"
                )
            used = {piece.shard for entry in old.entries.values() for _, piece in entry.parts()}
            self._replaced = [names.shard_file(prefix, shard, old.num_shards) for shard in used]

    def shard_names(self, count: int, usual: bool = True) -> ShardNames:
        """Choose names for `count` files: TensorFlow's usual ones only if the prefix is empty."""
        if count > MAX_SHARDS // 2:
            raise errors.InvalidArgumentError(
                f"{count} shards exceed the limit of {MAX_SHARDS // 2}"
            )
        if usual and self._listed and self._expect == ABSENT and not self._old_shards:
            return ShardNames(0, count)
        # Drawn from billions, so that no writer's late clean-up meets a name that is in use again.
        draw = random.SystemRandom()
        taken = {stat.path for stat in self._old_shards}
        while True:
            total = draw.randint(MAX_SHARDS // 2 + 1, MAX_SHARDS)
            first = draw.randint(0, total - count)
            if taken.isdisjoint(
                file.path for file in self._files(range(first, first + count), total)
            ):
                return ShardNames(first, total)

    def prepare(self, entries: Mapping[str, Entry], total: int, description: bytes) -> None:
        """Make the index that `commit` will publish."""
        index = Index(entries, total, description, save_id=os.urandom(16))
        self._prepared = _Prepared(index, self._index_file.plan_write(index.encode(), self._expect))

    def send_ahead(self) -> None:
        """Send the prepared index as far as readers cannot see. Then `commit` or `discard`."""
        assert self._prepared
        with progress.watch(None):
            self._prepared.write.send_ahead()

    def discard(self) -> None:
        if self._prepared:
            self._prepared.write.abort()

    def commit(self, shards: Iterable[int]) -> None:
        """Publish the index of these finished shards, then remove what it makes useless."""
        assert self._prepared
        index, write = self._prepared
        own = self._files(shards, index.num_shards)
        try:
            with progress.watch(None):
                write_files([write])
        except errors.OpError as error:
            # The write may have taken effect, or may yet: only the index itself can tell.
            ours = None
            with best_effort():
                current = self._read_index()
                ours = current is not None and current.save_id == index.save_id
            if not ours:
                if ours is False and not isinstance(error, TRANSIENT):
                    with best_effort():
                        delete_files(own)
                self.fail(error)
            if not isinstance(error, TRANSIENT + _LOST_RACE):
                raise  # It is in place, but may not be durable: the old shards stay too.
        self._sweep(keep=own)

    def overtaken(self) -> bool:
        """Tell whether another writer is known to have committed since this save began."""
        with best_effort():
            now, then = self._index_file.find(), self._old_index
            return (now and now.version) != (then and then.version)
        return False

    def fail(self, error: errors.OpError) -> NoReturn:
        """Raise `error`, or `AbortedError` if it stems from a faster writer's commit or sweep."""
        if not isinstance(error, TRANSIENT) and self.overtaken():
            raise errors.AbortedError(
                f"another writer saved {self._prefix.url!r} first, and its checkpoint stands"
            ) from error
        raise error

    def _files(self, shards: Iterable[int], total: int) -> list[Location]:
        return [names.shard_file(self._prefix, shard, total) for shard in shards]

    def _is_own(self, path: str) -> bool:
        """Tell whether a path in the prefix's directory is its index or one of its shards."""
        name = self._prefix.at(path).name
        return names.FILE_SUFFIX.sub("", name) == self._prefix.name != name

    def _list_files(self) -> None:
        try:
            listed = self._prefix.parent.children(f"{self._prefix.name}.")
        except errors.PermissionDeniedError:
            # To those who may not list, S3 denies a missing key too. The commit's condition is
            # what makes it safe to go on as if it were absent.
            try:
                self._old_index = self._index_file.find()
            except errors.PermissionDeniedError:
                if not self._prefix.can(Ability.CREATE_IF_ABSENT):
                    raise
            return
        self._listed = True
        for stat in listed:
            if not self._is_own(stat.path) or stat.is_directory:
                continue
            if stat.path.endswith(INDEX_SUFFIX):
                self._old_index = stat
            else:
                self._old_shards.append(stat)

    def _list_uploads(self) -> None:
        with best_effort():
            uploads = self._prefix.parent.open_uploads(f"{self._prefix.name}.")
            self._old_uploads = [upload for upload in uploads if self._is_own(upload.path)]

    def _read_index(self) -> Index | None:
        """Return the index that is there now, unless it is missing or damaged."""
        try:
            return Index.decode(self._index_file.read(MAX_INDEX_SIZE)[0], self._index_file.url)
        except (errors.NotFoundError, errors.DataLossError):
            return None

    def _sweep(self, keep: list[Location]) -> None:
        def is_garbage(leftover: Stat | OpenUpload) -> bool:
            return self._fenced or 0 < leftover.mtime_ns < time.time_ns() - ABANDONED_AFTER_NS

        shards = {self._prefix.at(stat.path) for stat in self._old_shards if is_garbage(stat)}
        with best_effort():
            delete_files(list(shards.union(self._replaced).difference(keep)))
        with best_effort():
            uploads = list(filter(is_garbage, self._old_uploads))
            parallel_map(
                self._prefix.abort_upload, uploads, self._prefix.backend.limits.concurrency
            )
