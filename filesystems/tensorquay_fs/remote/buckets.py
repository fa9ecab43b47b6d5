"""Buckets and keys seen as directories and files, for any object store.

A path is `bucket/key`. A directory is a bucket, a prefix that some key has, or an empty object
whose key ends in a slash. Some tools leave that slash out, so an empty object that has a
directory's name is that directory too.
"""

import contextlib
import itertools
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from tensorquay_fs import errors
from tensorquay_fs.backend import ABSENT, Backend, Part, Stat, Upload
from tensorquay_fs.remote.options import check_unicode
from tensorquay_fs.transfer.retry import TRANSIENT

WRITER_TAG = "tensorquay-upload"
"""The metadata field that says which upload made an object."""
_PAGE = 1000


def nanoseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6) * 1000


def bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    if not key:
        raise errors.FailedPreconditionError("it is a bucket; add the name of an object in it")
    return bucket, key


def bucket_and_prefix(directory: str) -> tuple[str, str]:
    """Return the bucket, and what the keys in `directory` start with."""
    bucket, slash, key = directory.partition("/")
    if not bucket:
        raise errors.InvalidArgumentError("the URL names no bucket")
    return bucket, key + slash


class BucketBackend(Backend):
    """Gives `stat`, the listings, `mkdir` and `rmdir`, from three requests."""

    @abstractmethod
    def head(self, path: str) -> Stat:
        """Describe one object."""

    @abstractmethod
    def scan(self, bucket: str, prefix: str, *, recursive: bool, page: int) -> Iterable[Stat]:
        """List keys and, unless `recursive`, common prefixes, with their trailing slashes.

        Asks for `page` entries at a time, and only as they are needed.
        """

    @abstractmethod
    def buckets(self) -> Iterable[str]: ...

    def is_hidden(self, path: str) -> bool:
        """Whether listings leave this object out."""
        return False

    def stat(self, path: str) -> Stat:
        with contextlib.suppress(errors.NotFoundError):
            return self.stat_file(path)
        if path and not self._has_keys(path) and "/" in path:
            raise errors.NotFoundError("no such object")
        return Stat(path, is_directory=True)

    def stat_file(self, path: str) -> Stat:
        if "/" not in path:
            raise errors.NotFoundError("it is a bucket")
        found = self.head(path)
        with contextlib.suppress(errors.PermissionDeniedError):
            if not found.size and self._has_keys(path):
                return found._replace(is_directory=True)
        return found

    def list(self, path: str) -> Iterator[Stat]:
        if not path:
            return (Stat(name, is_directory=True) for name in self.buckets())
        return self._entries(path, "", recursive=False)

    def list_prefix(self, path: str, prefix: str) -> Iterable[Stat]:
        if not path:
            return super().list_prefix(path, prefix)
        return self._entries(path, prefix, recursive=False)

    def list_recursive(self, path: str) -> Iterator[Stat]:
        return self._entries(path, "", recursive=True)

    def list_small_tree(self, path: str) -> Sequence[Stat] | None:
        keys = self.scan(*bucket_and_prefix(path), recursive=True, page=_PAGE) if path else None
        if keys is None or len(page := [*itertools.islice(keys, _PAGE)]) == _PAGE:
            return None
        return [*self._interpret(page, path, "", recursive=True)]

    def mkdir(self, path: str) -> None:
        if "/" in path:
            self.create(f"{path}/", 0, None).commit()
        else:  # A bucket is its owner's to make.
            self.stat(path)

    def rmdir(self, path: str) -> None:
        if "/" in path:
            with contextlib.suppress(errors.NotFoundError):
                self.delete(f"{path}/")

    def normalize(self, path: str) -> str:
        return super().normalize(check_unicode(path)).lstrip("/")

    def join(self, path: str, name: str) -> str:
        return f"{path}/{name}" if path else name

    def _has_keys(self, directory: str) -> bool:
        return any(self.scan(*bucket_and_prefix(directory), recursive=True, page=1))

    def _entries(self, path: str, prefix: str, *, recursive: bool) -> Iterator[Stat]:
        bucket, directory = bucket_and_prefix(path)
        keys = self.scan(bucket, directory + prefix, recursive=recursive, page=_PAGE)
        return self._interpret(keys, path, prefix, recursive=recursive)

    def _interpret(
        self, keys: Iterable[Stat], path: str, prefix: str, *, recursive: bool
    ) -> Iterator[Stat]:
        with_hidden, parents, empty = {path}, set(), []
        for stat in keys:
            parents.add(parent := stat.path.rpartition("/")[0])
            if stat.path.endswith("/"):
                if parent != path:
                    yield Stat(parent, 0, stat.mtime_ns, True)
            elif self.is_hidden(stat.path):
                if recursive and parent not in with_hidden:
                    with_hidden.add(parent)  # It may have nothing else to show that it is there.
                    yield Stat(parent, is_directory=True)
            elif stat.size:
                yield stat
            else:
                empty.append(stat)
        if "/" in path and not prefix and not parents:
            raise errors.NotFoundError("no such directory")
        for parent in list(parents) if empty else ():
            while (parent := parent.rpartition("/")[0]) and parent not in parents:
                parents.add(parent)
        for stat in empty:
            if stat.path not in parents:
                yield stat
            elif recursive:  # Otherwise the directory has been listed already.
                yield stat._replace(is_directory=True)


class ObjectUpload(Upload):
    """One request if the file comes as a single part. Safe to commit again after a lost answer."""

    def __init__(self, size: int | None, expect: str | None) -> None:
        self.expect = expect
        self.tag = os.urandom(16).hex()
        self.whole: Part | None = None
        self._size = size
        self._in_doubt = False

    @abstractmethod
    def send(self, part: Part) -> None:
        """Store one of several parts."""

    @abstractmethod
    def publish(self) -> None:
        """Make the object from the parts sent or else from `whole`, with `tag` as its `WRITER_TAG`.

        Raises `AbortedError` if the condition in `expect` fails.
        """

    @abstractmethod
    def published_tag(self) -> str | None:
        """Fetch the `WRITER_TAG` of the object that now has the target's name."""

    def write(self, part: Part) -> None:
        if part.size == self._size:
            self.whole = part
        else:
            self.send(part)

    def commit(self) -> None:
        # A writer who may not read goes on, and learns the outcome unless there is a conflict.
        with contextlib.suppress(errors.PermissionDeniedError):
            if self._took_effect():
                return
        try:
            self.publish()
        except TRANSIENT:
            self._in_doubt = True
            raise
        except (errors.AbortedError, errors.NotFoundError) as error:
            if self._took_effect():  # The earlier try was still under way.
                return
            if self.expect == ABSENT and isinstance(error, errors.AbortedError):
                raise errors.AlreadyExistsError("it already exists") from error
            if self.expect not in (None, ABSENT):
                raise errors.AbortedError("another writer changed or deleted it first") from error
            raise

    def _took_effect(self) -> bool:
        try:
            return self._in_doubt and self.published_tag() == self.tag
        except errors.NotFoundError:
            return False
