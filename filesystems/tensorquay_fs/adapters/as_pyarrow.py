"""Our schemes as a pyarrow filesystem, by way of the fsspec one."""

import atexit
import time
import weakref
from typing import Any

from pyarrow import PythonFile, allocate_buffer
from pyarrow.fs import FSSpecHandler

from tensorquay_fs import gfile
from tensorquay_fs.backend import MIB
from tensorquay_fs.location import Location
from tensorquay_fs.transfer import listing, trees
from tensorquay_fs.transfer.read_ahead import BufferedFile

_open_files: weakref.WeakSet[Any] = weakref.WeakSet()
_EXIT_PAUSES, _PAUSE_SECONDS = 50, 0.01
_JUMPS_ALLOWED = 2  # A Parquet file's footer takes one, or two if it is long.
_LARGEST_WHOLE = 32 * MIB
_FILES_FORESEEN = 4  # As many as a dataset opens at once.


class _Input(BufferedFile):
    """Reads into Arrow's own memory, which its pool reuses.

    Arrow lets only one thread at a time into a Python file, so it waits for each range in turn.
    A remote file that is small is therefore fetched whole once its reader keeps jumping. The files
    of a dataset are read alike, so the next few are fetched at their first jump.
    """

    def __init__(self, source: Location, handler: "Handler") -> None:
        super().__init__(source)
        limits = source.backend.limits
        one_round = limits.concurrency * limits.min_read_size
        self._may_hold = limits.remote and self.size <= min(one_round, _LARGEST_WHOLE)
        self._handler, self._jumps, self._read_to = handler, 0, 0
        self._whole: Any = None

    def read(self, size: int | None = -1, /) -> Any:
        start, size = self.tell(), self.available(size)
        if size and start != self._read_to and self._may_hold:
            self._note_jump()
        self._read_to = start + size
        if self._whole is None or not size:
            return self._next(size)
        self.seek(self._read_to)
        return self._whole[start : self._read_to]

    read_buffer = read

    def close(self) -> None:
        self._whole = None
        super().close()

    def _note_jump(self) -> None:
        self._jumps += 1
        keeps_jumping = self._jumps > _JUMPS_ALLOWED
        if keeps_jumping:
            self._handler.files_foreseen = _FILES_FORESEEN
        if self._whole is None and (keeps_jumping or self._handler.files_foreseen > 0):
            self._handler.files_foreseen -= not keeps_jumping
            self.seek(0)
            self._whole = self._next(self.size)

    def _next(self, size: int) -> Any:
        buffer = allocate_buffer(size)
        self.readinto(buffer)
        return buffer


class Handler(FSSpecHandler):  # type: ignore[misc]
    """Saves a request for each file opened, and never takes a name for a pattern."""

    files_foreseen = 0

    def open_input_file(self, path: str) -> Any:
        _open_files.add(file := _Input(self.fs.locate(path), self))
        return PythonFile(file, mode="r")

    open_input_stream = open_input_file

    def get_file_info(self, paths: list[str]) -> list[Any]:
        one_by_one = super().get_file_info
        if not paths:
            return []
        return listing.map_requests(lambda x: one_by_one([x])[0], paths, self.fs.locate(paths[0]))

    def get_file_info_selector(self, selector: Any) -> Any:
        """Lists first, and asks what the directory is only if that shows nothing in it."""
        depth, top = None if selector.recursive else 1, self.fs.locate(selector.base_dir).path
        found = self.fs.find(selector.base_dir, maxdepth=depth, withdirs=True, detail=True)
        inside = [self._create_file_info(path, info) for path, info in found.items() if path != top]
        return inside or super().get_file_info_selector(selector)

    def create_dir(self, path: str, recursive: bool) -> None:
        self.fs.mkdir(path, recursive, exist_ok=True)

    def delete_file(self, path: str) -> None:
        self.fs.rm_file(path)

    def delete_dir(self, path: str) -> None:
        gfile.rmtree(self.fs.locate(path))

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        if not path.strip("/"):
            raise ValueError("refusing to delete everything in the store")
        trees.check_may_empty(self.fs.locate(path))
        if not missing_dir_ok or self.fs.exists(path):
            for child in self.fs.ls(path, detail=False):
                self.delete_dir(child)
            self.fs.makedirs(path, exist_ok=True)

    def move(self, src: str, dest: str) -> None:
        gfile.rename(self.fs.locate(src), self.fs.locate(dest), overwrite=True)

    def copy_file(self, src: str, dest: str) -> None:
        gfile.copy(self.fs.locate(src), self.fs.locate(dest), overwrite=True)


@atexit.register
def _let_arrow_finish() -> None:
    """Arrow's threads drop our objects after a read returns, and abort if Python is exiting."""
    for _ in range(_EXIT_PAUSES):
        time.sleep(_PAUSE_SECONDS)
        if not _open_files:
            return
