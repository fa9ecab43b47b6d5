"""Any fsspec filesystem as a backend."""

import contextlib
from collections.abc import Iterable
from datetime import datetime
from typing import IO, Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from tensorquay_fs import errors
from tensorquay_fs.adapters.foreign import FileUpload, ForeignBackend
from tensorquay_fs.backend import Ability, Stat, Upload

# Their `mkdir` does nothing, or makes a bucket.
_OBJECT_STORES = {"abfs", "az", "gcs", "gs", "oci", "oss", "s3"}
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created")
_VERSION_KEYS = ("ETag", "etag", "generation", "ino")


class FsspecBackend(ForeignBackend):
    """Serves `protocol` with `options` for its class, or serves a `filesystem` that is built."""

    def __init__(self, *, protocol: str, filesystem: Any = None, **options: Any) -> None:
        self.scheme, self._built, self._options = protocol, filesystem, options
        try:
            self._class = type(filesystem) if filesystem else fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise errors.UnimplementedError(f"fsspec cannot serve {protocol}://: {error}") from None
        names = self._class.protocol
        protocols = {names} if isinstance(names, str) else set(names)
        self.on_disk = "file" in protocols
        if "s3" in protocols:  # s3fs holds an upload back until it is told to commit.
            self.abilities = Ability.ATOMIC_COMMIT | Ability.COPY
        elif not protocols & _OBJECT_STORES:
            self.abilities = Ability.MKDIR

    def stat(self, path: str) -> Stat:
        with self.asking("find", path):
            filesystem, name = self._resolve(path)
            return _describe(path, filesystem.info(name))

    def list(self, path: str) -> Iterable[Stat]:
        with self.asking("list", path):
            filesystem, name = self._resolve(path)
            listed = {info["name"].rstrip("/"): info for info in filesystem.ls(name, detail=True)}
            itself = listed.pop(name.rstrip("/"), None)
            if itself and itself["type"] == "file" and not itself["name"].endswith("/"):
                raise errors.FailedPreconditionError("it is not a directory")
            if not listed and not itself:
                filesystem.info(name)  # Some filesystems list a missing directory as empty.
            for child, info in listed.items():
                if info.get("islink"):  # A listing does not say what it leads to.
                    with contextlib.suppress(OSError):
                        listed[child] = filesystem.info(child) | {"islink": True}
        return [
            _describe(
                self.join(path, child.rpartition("/")[2]), {**info, "size": info["size"] or 0}
            )
            for child, info in listed.items()
        ]

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        filesystem, name = self._resolve(path)
        return bytes(filesystem.cat_file(name, start=start, end=stop))

    def open_output(self, path: str) -> IO[bytes]:
        filesystem, name = self._resolve(path)
        file: IO[bytes] = filesystem.open(name, "wb")
        return file

    def create(self, path: str, size: int | None, expect: str | None) -> Upload:
        if Ability.ATOMIC_COMMIT not in self.abilities:
            return super().create(path, size, expect)
        with self.asking("write", path):
            filesystem, name = self._resolve(path)
            # `open` would also keep the file, for ever, in a transaction.
            return _HeldUpload(self, path, filesystem._open(name, "wb", autocommit=False))

    def delete(self, path: str) -> None:
        with self.asking("delete", path):
            filesystem, name = self._resolve(path)
            filesystem.rm_file(name)

    def mkdir(self, path: str) -> None:
        if Ability.MKDIR in self.abilities:
            with self.asking("make", path):
                filesystem, name = self._resolve(path)
                filesystem.makedirs(name, exist_ok=True)

    def rmdir(self, path: str) -> None:
        with self.asking("delete", path):
            filesystem, name = self._resolve(path)
            filesystem.rmdir(name)

    def copy(self, source: Stat, target: str) -> None:
        with self.asking("copy to", target):
            filesystem, name = self._resolve(source.path)
            filesystem.cp_file(name, self._resolve(target)[1])

    def disk_path(self, path: str) -> str | None:
        with self.asking("find", path):
            filesystem, name = self._resolve(path)
        while isinstance(filesystem, DirFileSystem | CachingFileSystem):
            name = filesystem._join(name) if isinstance(filesystem, DirFileSystem) else name
            filesystem = filesystem.fs
        is_local = isinstance(filesystem, LocalFileSystem)
        return str(filesystem._strip_protocol(name)) if is_local else None

    def _resolve(self, path: str) -> tuple[Any, str]:
        """Return the filesystem, which may depend on the URL's host, and its name for `path`."""
        if self._built:
            filesystem, url = self._built, path
        else:  # `url_to_fs` would take `::` in a name for a chain. fsspec caches the instances.
            url = f"{self.scheme}://{path}"
            filesystem = self._class(**self._class._get_kwargs_from_urls(url) | self._options)
        filesystem.invalidate_cache()  # Or it would not see what other processes write.
        return filesystem, filesystem._strip_protocol(url)


class _HeldUpload(FileUpload):
    file: Any

    def publish(self) -> None:
        self.file.close()
        self.file.commit()

    def discard(self) -> None:
        self.file.closed = True  # Or its finalizer would go on uploading.
        self.file.discard()


def _describe(path: str, info: dict[str, Any]) -> Stat:
    is_link = bool(info.get("islink")) or info["type"] == "link"
    if info["type"] == "directory":
        return Stat(path, is_directory=True, is_link=is_link)
    if info.get("size") is None:
        raise errors.UnimplementedError("the store does not tell its size")
    modified = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)
    return Stat(path, info["size"], _nanoseconds(modified), False, version, is_link)


def _nanoseconds(moment: Any) -> int:
    with contextlib.suppress(TypeError, ValueError):  # Each filesystem has a form of its own.
        if isinstance(moment, str):
            moment = datetime.fromisoformat(moment)
        return round(float(moment.timestamp() if isinstance(moment, datetime) else moment) * 1e9)
    return 0
