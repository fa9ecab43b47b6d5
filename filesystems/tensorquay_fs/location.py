"""A path on a backend: the way that everything above the backends reaches a store."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tensorquay_fs import errors, system
from tensorquay_fs.backend import MIB, Ability, Backend, Chunk, OpenUpload, Stat
from tensorquay_fs.masking import masked
from tensorquay_fs.transfer.download import OpenFile
from tensorquay_fs.transfer.parallel import parallel_map, split
from tensorquay_fs.transfer.retry import once, persistently
from tensorquay_fs.transfer.upload import FileWrite, write_files

T = TypeVar("T")

UNREACHABLE_NAMES = ("", os.curdir)
"""Keys such as `a//b` and `a/./b` put these in listings. In a URL they would mean the parent."""

_FIRST_READ = 4 * MIB


@dataclass(frozen=True, slots=True)
class Location:
    """Its methods retry passing failures and raise our errors, which name the URL."""

    backend: Backend
    scheme: str
    """Empty for a plain local path."""
    path: str

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __str__(self) -> str:
        return self.url

    def __repr__(self) -> str:
        return masked(f"Location({self.url!r})")

    @property
    def name(self) -> str:
        return self.backend.split(self.path)[1]

    @property
    def parent(self) -> "Location":
        return self.at(self.backend.split(self.path)[0])

    def at(self, path: str) -> "Location":
        """Return another path on the same store, such as one from a listing."""
        return Location(self.backend, self.scheme, path)

    def anchored(self) -> "Location":
        """Return this place as one that a later `chdir` cannot move."""
        if not self.backend.on_disk or os.path.isabs(self.path):
            return self
        return self.at(once("find", self.url, system.absolute, self.path))

    def resolved(self) -> "Location":
        """Return this place without links or `..`, so that its spellings compare equal."""
        if not self.backend.on_disk:
            return self
        return self.at(once("find", self.url, os.path.realpath, self.path))

    def real_path(self) -> str | None:
        """Return where this leads on this machine's disks, through any wrapper and any link."""
        path = self.backend.disk_path(self.path)
        return path and once("find", self.url, os.path.realpath, path)

    def __truediv__(self, name: str) -> "Location":
        return self.at(self.backend.join(self.path, name))

    def __add__(self, suffix: str) -> "Location":
        return self.at(self.path + suffix)

    def can(self, ability: Ability) -> bool:
        return ability in self.backend.abilities

    def stat(self) -> Stat:
        return persistently("find", self.url, self.backend.stat, self.path)

    def find(self) -> Stat | None:
        """Like `stat`, but `None` if the store says that nothing is there."""
        return self._find(self.backend.stat)

    def find_file(self) -> Stat | None:
        """Like `find`, but quicker on an object store, where a directory may give `None` too."""
        return self._find(self.backend.stat_file)

    def children(self, prefix: str = "") -> list[Stat]:
        """List this directory. With a `prefix` of names, a missing directory is just empty."""
        if not prefix:
            return self._collect(self.backend.list)
        try:
            return self._collect(self.backend.list_prefix, prefix)
        except errors.NotFoundError:
            return []

    def names(self, prefix: str = "") -> list[tuple[str, bool]]:
        """List the names in this directory, each with whether it is a directory."""
        return self._collect(self.backend.list_names, prefix)

    def descendants(self) -> list[Stat]:
        """`RECURSIVE_LIST`: every file below this directory, and the directories that were made."""
        return self._collect(self.backend.list_recursive)

    def descendants_if_few(self) -> Sequence[Stat] | None:
        """Like `descendants`, if a single request gives them all."""
        return persistently("list", self.url, self.backend.list_small_tree, self.path)

    def open_uploads(self, prefix: str = "") -> list[OpenUpload]:
        """List unfinished uploads into this directory, where the store can."""
        if self.can(Ability.LIST_UPLOADS):
            with contextlib.suppress(errors.NotFoundError):
                return self._collect(self.backend.list_uploads, prefix)
        return []

    def abort_upload(self, upload: OpenUpload) -> None:
        with contextlib.suppress(errors.NotFoundError):
            persistently("abort", self.at(upload.path).url, self.backend.abort_upload, upload)

    def open(self) -> OpenFile:
        reader = persistently("open", self.url, self.backend.open, self.path)
        return OpenFile(self.url, reader, self.backend.limits)

    def read(self, limit: int | None = None) -> tuple[bytearray, Stat]:
        """Return the whole file and what it was when read. Refuses more than `limit` bytes."""
        reader, started = persistently(
            "open", self.url, self.backend.open_start, self.path, _FIRST_READ
        )
        with OpenFile(self.url, reader, self.backend.limits) as file:
            first = min(file.size, _FIRST_READ)
            with file.cursor(0, first, started) as cursor:
                if limit is not None and file.size > limit:
                    raise errors.ResourceExhaustedError(
                        f"{self.url!r} has {file.size} bytes, and the limit is {limit}"
                    )
                data = bytearray(file.size)
                cursor.fill(memoryview(data)[:first])
            file.read_into(first, memoryview(data)[first:])
        return data, file.stat

    def write(self, data: Chunk, *, expect: str | None = None) -> None:
        """Write the whole file; with `expect`, only over `ABSENT` or over that version."""
        write_files([self.plan_write(data, expect)])

    def plan_write(self, data: Chunk, expect: str | None) -> FileWrite:
        view = memoryview(data)
        # Some stores honour a version only on a single request.
        whole = expect is not None and len(view) <= self.backend.limits.max_part_size
        return FileWrite(self, len(view), lambda a, b: [view[a:b]], expect=expect, whole=whole)

    def delete(self) -> None:
        """Make sure that this file is gone."""
        delete_files([self])

    def make_directories(self) -> None:
        """Make this directory and its parents, on stores where files cannot do without them."""
        if not self.can(Ability.DIRECTORIES):
            return
        if (found := self.find()) is None:
            if self.parent != self:
                self.parent.make_directories()
            with contextlib.suppress(errors.AlreadyExistsError):
                persistently("make", self.url, self.backend.mkdir, self.path)
        elif not found.is_directory:
            raise not_a_directory(self.url)

    def _find(self, stat: Callable[[str], Stat]) -> Stat | None:
        try:
            return persistently("find", self.url, stat, self.path)
        except errors.NotFoundError:
            return None

    def _collect(self, listing: Callable[..., Iterable[T]], *arguments: str) -> list[T]:
        return persistently("list", self.url, lambda: list(listing(self.path, *arguments)))


def not_a_directory(url: str) -> errors.OpError:
    return errors.FailedPreconditionError(f"{url!r} is a file, not a directory")


def delete_files(files: Sequence[Location]) -> None:
    """Make sure that these files, all on one store, are gone."""
    if not files:
        return
    backend = files[0].backend

    def delete(batch: range) -> None:
        paths = [files[index].path for index in batch]
        with contextlib.suppress(errors.NotFoundError):
            persistently("delete", files[batch.start].url, backend.delete_files, paths)

    limits = backend.limits
    parallel_map(delete, split(len(files), limits.delete_batch), limits.small_workers)
