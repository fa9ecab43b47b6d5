"""Local disk. A file is written under a hidden name, synced, and then renamed into place."""

import contextlib
import errno
import os
import stat as modes
import time
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from tensorquay_fs import errors, system
from tensorquay_fs.backend import (
    ABSENT,
    MIB,
    Ability,
    Backend,
    Chunk,
    Limits,
    OpenUpload,
    Part,
    Reader,
    Stat,
    Upload,
)
from tensorquay_fs.backends.local_reader import describe, open_file
from tensorquay_fs.remote import hidden
from tensorquay_fs.transfer.parallel import parallel_map
from tensorquay_fs.transfer.retry import once

_batched: ContextVar[frozenset[str]] = ContextVar("batched", default=frozenset())
"""The files whose directories `LocalBackend.batch` is going to sync."""


def _directory_of(path: str) -> str:
    return os.path.dirname(path) or os.curdir


def _look_up(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


class _LocalUpload(Upload):
    def __init__(self, path: str, expect: str | None) -> None:
        # Writing to a link writes to its target, as it does with `open`.
        if (old := _look_up(path)) and modes.S_ISLNK(old.st_mode):
            old = _look_up(path := os.path.realpath(path))
        self._path, self._expect = system.absolute(path), expect
        self._is_batched = path in _batched.get()
        directory, name = os.path.split(self._path)
        self._hidden = os.path.join(directory, str(hidden.HiddenName.draw(name)))
        if old and not modes.S_ISREG(old.st_mode):
            raise errors.FailedPreconditionError("it is a directory or a device, not a file")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | system.BINARY
        # A replacement is never more public than the file that it replaces.
        self._descriptor = os.open(self._hidden, flags, old.st_mode & 0o777 if old else 0o666)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False
        if old:
            with contextlib.suppress(OSError):  # Restores what the umask took, where mounts allow.
                os.chmod(self._hidden, old.st_mode & 0o777)

    def write(self, part: Part) -> None:
        offset = part.offset
        for chunk in part:
            rest = memoryview(chunk)
            while rest:
                count = system.write_at(self._descriptor, rest, offset)
                rest, offset = rest[count:], offset + count
        if part.size >= MIB:
            system.start_writeback(self._descriptor, part.offset, part.size)

    def commit(self) -> None:
        if self._close.alive:
            # Inodes are reused and the kernel's clock is coarse: a fine time keeps versions apart.
            with contextlib.suppress(OSError):
                os.utime(self._hidden, ns=(time.time_ns(),) * 2)
            system.sync_file(self._descriptor)
            self._close()
        if self._expect is None:
            os.replace(self._hidden, self._path)
        elif self._expect == ABSENT:
            self._publish_if_absent()
        else:
            self._publish_if_unchanged()
        if not self._is_batched:
            system.sync_directory(_directory_of(self._path))

    def abort(self) -> None:
        self._close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._hidden)

    def _publish_if_absent(self) -> None:
        try:
            os.link(self._hidden, self._path)
        except OSError as error:
            if error.errno not in (errno.EPERM, *system.UNSUPPORTED):
                raise
            with system.locked(_directory_of(self._path)):  # This mount has no hard links.
                if os.path.lexists(self._path):
                    raise errors.AlreadyExistsError("it already exists") from None
                os.replace(self._hidden, self._path)
        self.abort()

    def _publish_if_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError), system.locked(self._path):
            if describe(self._path, os.stat(self._path)).version == self._expect:
                os.replace(self._hidden, self._path)
                return
        raise errors.AbortedError("another writer changed it first")


class LocalBackend(Backend):
    contract_version = 1
    on_disk = True
    abilities = (
        Ability.PARALLEL_PARTS
        | Ability.ATOMIC_COMMIT
        | Ability.CREATE_IF_ABSENT
        | Ability.REPLACE_IF_UNCHANGED
        | Ability.PINNED_READS
        | Ability.DIRECTORIES
        | Ability.MKDIR
        | Ability.RENAME
        | Ability.APPEND
        | Ability.LIST_UPLOADS
    )

    def __init__(self, *, concurrency: int | None = None) -> None:
        self.limits = Limits(
            concurrency=concurrency or min(max(system.usable_cores(), 2), 16),
            small_concurrency=concurrency or 16,  # Syncs that wait together share a journal write.
            remote=False,
        )

    def stat(self, path: str) -> Stat:
        try:
            found = os.lstat(path)
            is_link = modes.S_ISLNK(found.st_mode)
            return describe(path, os.stat(path) if is_link else found, is_link)
        except NotADirectoryError:
            raise errors.NotFoundError("one of its parents is a file") from None

    def list(self, path: str) -> Iterator[Stat]:
        return self.list_prefix(path, "")

    def list_prefix(self, path: str, prefix: str) -> Iterator[Stat]:
        with os.scandir(path) as entries:
            for entry in entries:
                name = entry.name
                if not name.startswith(prefix) or name.endswith(hidden.SUFFIX):
                    continue
                is_link = entry.is_symlink()
                follow = not is_link or os.path.exists(entry.path)
                try:
                    found = os.stat(entry.path, follow_symlinks=follow)
                except FileNotFoundError:  # Deleted since the directory was read.
                    continue
                yield describe(self.join(path, name), found, is_link)

    def list_names(self, path: str, prefix: str) -> Iterator[tuple[str, bool]]:
        with os.scandir(path) as entries:
            for entry in entries:
                name = entry.name
                if name.startswith(prefix) and not name.endswith(hidden.SUFFIX):
                    yield name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()

    def open(self, path: str) -> Reader:
        return open_file(path)

    def create(self, path: str, size: int | None, expect: str | None) -> Upload:
        return _LocalUpload(path, expect)

    def delete(self, path: str) -> None:
        os.unlink(path)

    def mkdir(self, path: str) -> None:
        os.mkdir(path)
        system.sync_directory(_directory_of(path))

    def rmdir(self, path: str) -> None:
        os.rmdir(path)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)
        system.sync_directory(_directory_of(target))

    def append(self, path: str, data: Chunk) -> None:
        with open(path, "ab") as file:
            file.write(data)

    def list_uploads(self, path: str, prefix: str) -> Iterator[OpenUpload]:
        for name in os.listdir(path):
            if (upload := hidden.HiddenName.parse(name)) and upload.stem.startswith(prefix):
                target, handle = self.join(path, upload.stem), self.join(path, name)
                with contextlib.suppress(FileNotFoundError):
                    yield OpenUpload(target, handle, os.stat(handle).st_mtime_ns)

    def abort_upload(self, upload: OpenUpload) -> None:
        os.unlink(upload.handle)

    @contextlib.contextmanager
    def batch(self, paths: Sequence[str]) -> Iterator[None]:
        token = _batched.set(frozenset(paths))
        try:
            yield
        finally:
            _batched.reset(token)
        parallel_map(
            lambda directory: once("write to", directory, system.sync_directory, directory),
            list(set(map(_directory_of, paths))),
            self.limits.small_workers,
        )

    def normalize(self, path: str) -> str:
        if not path or "\0" in path:
            raise errors.InvalidArgumentError(f"{path!r} is not a path")
        if path[0] == "~" and path[1:2] in ("", "/", os.sep):
            if os.path.lexists("~"):  # TensorFlow takes the name literally, and so makes these.
                raise errors.InvalidArgumentError(
                    f"{path!r} could mean the home directory or the '~' in the working directory: "
                    f"give the full path, or {os.path.join(os.curdir, path)!r}"
                )
            path = os.path.expanduser(path)
        # `..` is left to the system, which knows where links lead.
        return os.path.dirname(path) if not os.path.basename(path) else path

    def join(self, path: str, name: str) -> str:
        return name if path == os.curdir and name != "~" else os.path.join(path, name)

    def split(self, path: str) -> tuple[str, str]:
        parent, name = os.path.split(path)
        return parent or os.curdir, "" if path == os.curdir else name
