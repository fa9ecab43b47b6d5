"""Any pyarrow filesystem as a backend."""

import os
from collections.abc import Iterable
from typing import IO, Any

from tensorquay_fs import errors
from tensorquay_fs.adapters import import_pyarrow
from tensorquay_fs.adapters.foreign import ForeignBackend
from tensorquay_fs.backend import Ability, Stat
from tensorquay_fs.remote.per_process import PerProcess

_CLASSES = {
    "abfs": "AzureFileSystem",
    "file": "LocalFileSystem",
    "gcs": "GcsFileSystem",
    "gs": "GcsFileSystem",
    "hdfs": "HadoopFileSystem",
    "s3": "S3FileSystem",
}


class PyarrowBackend(ForeignBackend):
    """Serves `protocol` with `options` for its class, or serves a `filesystem` that is built."""

    abilities = Ability.MKDIR

    def __init__(self, *, protocol: str, filesystem: Any = None, **options: Any) -> None:
        self._arrow = import_pyarrow().fs
        if filesystem is None and protocol not in _CLASSES:
            raise errors.UnimplementedError(
                f"pyarrow has no {protocol}://. Set the option protocol to one of: "
                f"{', '.join(_CLASSES)}"
            )
        self.scheme, self._built, self._options = protocol, filesystem, options
        self.on_disk = protocol == "file" if filesystem is None else filesystem.type_name == "local"
        self._filesystems: PerProcess[Any] = PerProcess()

    def stat(self, path: str) -> Stat:
        with self.asking("find", path):
            filesystem, name = self._resolve(path)
            info = filesystem.get_file_info(name)
        if info.type == self._arrow.FileType.NotFound:
            raise errors.NotFoundError("no such file or directory")
        return self._describe(path, info)

    def list(self, path: str) -> Iterable[Stat]:
        with self.asking("list", path):
            filesystem, name = self._resolve(path)
            infos = filesystem.get_file_info(self._arrow.FileSelector(name))
        return [self._describe(self.join(path, info.base_name), info) for info in infos]

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        filesystem, name = self._resolve(path)
        with filesystem.open_input_file(name) as file:
            return bytes(file.read_at(stop - start, start))

    def open_output(self, path: str) -> IO[bytes]:
        filesystem, name = self._resolve(path)
        # By default it would compress a file whose name ends in `.gz`.
        file: IO[bytes] = filesystem.open_output_stream(name, compression=None)
        return file

    def delete(self, path: str) -> None:
        with self.asking("delete", path):
            filesystem, name = self._resolve(path)
            filesystem.delete_file(name)

    def mkdir(self, path: str) -> None:
        with self.asking("make", path):
            filesystem, name = self._resolve(path)
            filesystem.create_dir(name)

    def rmdir(self, path: str) -> None:
        if self.list(path):  # pyarrow would delete the contents too.
            raise errors.FailedPreconditionError("the directory is not empty")
        with self.asking("delete", path):
            filesystem, name = self._resolve(path)
            filesystem.delete_dir(name)

    def disk_path(self, path: str) -> str | None:
        filesystem, name = self._resolve(path)
        while filesystem.type_name == "subtree":
            filesystem, name = filesystem.base_fs, filesystem.base_path + name
        return name if filesystem.type_name == "local" else None

    def _resolve(self, path: str) -> tuple[Any, str]:
        if self._built is not None:
            return self._built, path
        options, host = self._options, None
        if self.scheme == "hdfs":  # Only there does the URL name a server.
            host, _, rest = path.partition("/")
            options, path = {"host": f"hdfs://{host}" if host else "default", **options}, f"/{rest}"
            options.setdefault("port", 0)
        kind = getattr(self._arrow, _CLASSES[self.scheme])
        return self._filesystems.get(lambda: kind(**options), host), path

    def _describe(self, path: str, info: Any) -> Stat:
        is_directory = info.type == self._arrow.FileType.Directory
        is_link = os.path.islink(self.disk_path(path) or "")  # pyarrow follows them without a word.
        return Stat(path, info.size or 0, info.mtime_ns or 0, is_directory, None, is_link)
