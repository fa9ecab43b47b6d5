"""Local disk."""

import contextlib
import os
import stat as modes
from collections.abc import Iterator, Sequence

from tensorquay_fs import errors, system
from tensorquay_fs.backend import Ability, Backend, Chunk, Limits, OpenUpload, Reader, Stat, Upload
from tensorquay_fs.backends.local_reader import describe, open_file
from tensorquay_fs.backends.local_upload import Batch, LocalUpload, directory_of
from tensorquay_fs.remote import hidden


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
        workers = concurrency or min(max(system.usable_cores(), 2), 16)
        self.limits = Limits(concurrency=workers, remote=False)
        self._syncs_at_once = concurrency or 16  # Those that wait together share a journal write.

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
        return LocalUpload(path, expect)

    def delete(self, path: str) -> None:
        os.unlink(path)

    def mkdir(self, path: str) -> None:
        os.mkdir(path)
        system.sync_directory(directory_of(path))

    def rmdir(self, path: str) -> None:
        os.rmdir(path)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)
        system.sync_directory(directory_of(target))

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

    def batch(self, paths: Sequence[str]) -> contextlib.AbstractContextManager[None]:
        return Batch(paths, self._syncs_at_once).collecting()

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
