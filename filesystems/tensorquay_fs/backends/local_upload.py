"""Writing a local file: under a hidden name, which is synced and then renamed into place."""

import contextlib
import errno
import os
import stat as modes
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from tensorquay_fs import errors, system
from tensorquay_fs.backend import ABSENT, MIB, Part, Upload
from tensorquay_fs.backends.local_reader import describe
from tensorquay_fs.remote import hidden
from tensorquay_fs.transfer.parallel import parallel_map
from tensorquay_fs.transfer.retry import persistently

_MOST_WAITING = 50  # Each holds a descriptor.
_batch: ContextVar["Batch | None"] = ContextVar("batch", default=None)


def directory_of(path: str) -> str:
    return os.path.dirname(path) or os.curdir


def _look_up(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


class LocalUpload(Upload):
    def __init__(self, path: str, expect: str | None) -> None:
        self._batch = batch if (batch := _batch.get()) and path in batch.paths else None
        # Writing to a link writes to its target, as it does with `open`.
        if (old := _look_up(path)) and modes.S_ISLNK(old.st_mode):
            old = _look_up(path := os.path.realpath(path))
        self.path, self._expect = system.absolute(path), expect
        directory, name = os.path.split(self.path)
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
        if self._batch:
            self._batch.add(self)
        else:
            self.publish()
            system.sync_directory(directory_of(self.path))

    def publish(self) -> None:
        if self._close.alive:
            # Inodes are reused and the kernel's clock is coarse: a fine time keeps versions apart.
            with contextlib.suppress(OSError):
                os.utime(self._hidden, ns=(time.time_ns(),) * 2)
            system.sync_file(self._descriptor)
            self._close()
        if self._expect is None:
            os.replace(self._hidden, self.path)
        elif self._expect == ABSENT:
            self._publish_if_absent()
        else:
            self._publish_if_unchanged()

    def abort(self) -> None:
        self._close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._hidden)

    def _publish_if_absent(self) -> None:
        try:
            os.link(self._hidden, self.path)
        except OSError as error:
            if error.errno not in (errno.EPERM, *system.UNSUPPORTED):
                raise
            with system.locked(directory_of(self.path)):  # This mount has no hard links.
                if os.path.lexists(self.path):
                    raise errors.AlreadyExistsError("it already exists") from None
                os.replace(self._hidden, self.path)
        self.abort()

    def _publish_if_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError), system.locked(self.path):
            if describe(self.path, os.stat(self.path)).version == self._expect:
                os.replace(self._hidden, self.path)
                return
        raise errors.AbortedError("another writer changed it first")


class Batch:
    """Commits small files together. A sync slows every thread that is making files beside it."""

    def __init__(self, paths: Sequence[str], workers: int) -> None:
        self.paths, self._workers = set(paths), workers
        self._waiting: list[LocalUpload] = []
        self._directories: set[str] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = _batch.set(self)
        try:
            yield
            self._publish()
        finally:
            _batch.reset(token)
            for upload in self._waiting:
                with contextlib.suppress(OSError):
                    upload.abort()
        parallel_map(
            lambda path: persistently("write to", path, system.sync_directory, path),
            list(self._directories),
            self._workers,
        )

    def add(self, upload: LocalUpload) -> None:
        with self._lock:
            self._waiting.append(upload)
            if len(self._waiting) == _MOST_WAITING:  # After a failure here, the rest only wait.
                self._publish()

    def _publish(self) -> None:
        def publish(upload: LocalUpload) -> str:
            persistently("write", upload.path, upload.publish)
            return directory_of(upload.path)

        self._directories.update(parallel_map(publish, self._waiting, self._workers))
        self._waiting = []
