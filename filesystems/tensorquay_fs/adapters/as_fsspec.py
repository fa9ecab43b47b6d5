"""Our schemes as an fsspec filesystem."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.callbacks import Callback
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.local import make_path_posix
from fsspec.utils import stringify_path

from tensorquay_fs import errors, gfile, registry
from tensorquay_fs.adapters.outputs import CompressedOutput, Output, TextOutput
from tensorquay_fs.adapters.pairs import Pair, copy_pairs, real_moves
from tensorquay_fs.backend import ABSENT, Ability, Stat
from tensorquay_fs.location import Location, delete_files
from tensorquay_fs.transfer import listing, progress, trees
from tensorquay_fs.transfer.read_ahead import BufferedFile


@functools.cache
def filesystem_class(scheme: str) -> Any:
    """Return a class for one scheme, as fsspec keeps the protocol in the class."""
    scheme = registry.clean_scheme(scheme)
    registry.backend_for(scheme)
    root = "/" if scheme == "file" else ""
    return type("TensorquayFileSystem", (FileSystem,), {"protocol": scheme, "root_marker": root})


def _rebuild(scheme: str) -> Any:
    return filesystem_class(scheme)()


class _Listed(NamedTuple):
    files: dict[str, Stat]
    directories: set[str]


class FileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Unlike fsspec's defaults, it never takes a store's failure for a missing file."""

    protocol: str
    cachable = False
    _listed: _Listed | None = None
    """What listings have shown, in a copy of this object that serves one call on many."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.protocol,)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return cls.locate(path).path

    @classmethod
    def locate(cls, path: Any) -> Location:
        text, start = stringify_path(path), f"{cls.protocol}://"
        if text[: len(start)].lower() == start:
            text = text[len(start) :]
        if cls.protocol == "file" and text.startswith("~"):  # By our rules, not fsspec's.
            text = registry.locate(text).anchored().path
        return registry.locate(start + (make_path_posix(text) if cls.protocol == "file" else text))

    # Looking.

    def info(self, path: Any, **_: Any) -> dict[str, Any]:
        return _describe(self._stat(self.locate(path)))

    def exists(self, path: Any, **_: Any) -> bool:
        return self.locate(path).find() is not None

    def isdir(self, path: Any) -> bool:
        return not self._known(location := self.locate(path)) and gfile.isdir(location)

    def isfile(self, path: Any) -> bool:
        found = self.locate(path).find()
        return found is not None and not found.is_directory

    def modified(self, path: Any) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def ls(self, path: Any, detail: bool = True, **_: Any) -> list[Any]:
        directory = self.locate(path)
        stats = sorted(listing.list_or_describe(directory, Location.children), key=lambda x: x.path)
        for stat in stats:
            trees.check_inside(directory, stat)
        self._remember(stats)
        return [_describe(stat) if detail else stat.path for stat in stats]

    def walk(self, path: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        if len(arguments) < 3:
            options.setdefault("on_error", _raise_unless_missing)
        visits: Iterator[Any] = super().walk(path, *arguments, **options)
        return visits

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **options: Any,
    ) -> Any:
        """List first, and in as few requests as the store allows."""
        if known := self._known(root := self.locate(path)):
            return {root.path: _describe(known)} if detail else [root.path]
        below = []
        if maxdepth in (None, 1) and "on_error" not in options:
            with contextlib.suppress(errors.NotFoundError, errors.FailedPreconditionError):
                below = root.children() if maxdepth else listing.list_tree(root, follow_links=True)
        if not below:
            return super().find(path, maxdepth, withdirs, detail, **options)
        found = {stat.path: stat for stat in below if withdirs or not stat.is_directory}
        if withdirs and detail and root.path and root.can(Ability.DIRECTORIES):
            found[root.path] = root.stat()
        for stat in below:
            names = trees.check_inside(root, stat)
            for directory in accumulate(names[:-1], root.backend.join, initial=root.path):
                if withdirs and directory and directory not in found:
                    found[directory] = Stat(directory, is_directory=True)
        self._remember(below)
        paths = sorted(found)
        return {name: _describe(found[name]) for name in paths} if detail else paths

    def _for_one_call(self) -> "FileSystem":
        """fsspec asks about each match of a pattern in turn, which would be a request for each."""
        filesystem = type(self)()
        filesystem._listed = _Listed({}, set())
        return filesystem

    def _remember(self, stats: Iterable[Stat]) -> None:
        if listed := self._listed:
            for stat in stats:
                if not stat.is_directory:
                    listed.files.setdefault(stat.path, stat)
                directory = stat.path if stat.is_directory else stat.path.rpartition("/")[0]
                while directory and directory not in listed.directories:
                    listed.directories.add(directory)
                    directory = directory.rpartition("/")[0]

    def _known(self, location: Location) -> Stat | None:
        """Describe a listed file. On an object store, its name can be a directory's as well."""
        if not self._listed or location.path in self._listed.directories:
            return None
        return self._listed.files.get(location.path)

    def _stat(self, location: Location) -> Stat:
        return self._known(location) or location.stat()

    def _stat_to_download(self, location: Location) -> Stat:
        """Of a directory, a download needs to know only that it is one."""
        listed, path = self._listed, location.path
        if listed and path in listed.directories and path not in listed.files:
            return Stat(path, is_directory=True)
        return self._stat(location)

    # Reading and writing.

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if "r" in mode:
            return super().open(path, mode, compression=compression, **options)
        codec = get_compression(self._strip_protocol(path), compression)
        text = {
            key: options.pop(key) for key in ("encoding", "errors", "newline") if key in options
        }
        file = super().open(path, mode.replace("t", "").replace("b", "") + "b", **options)
        if codec:
            file = CompressedOutput(file, compr[codec](file, mode=mode[0]))
        return file if "b" in mode else TextOutput(file, **text)

    def _open(self, path: Any, mode: str = "rb", autocommit: bool = True, **_: Any) -> Any:
        location = self.locate(path)
        if mode == "rb":
            return BufferedFile(location)
        if "x" in mode and location.find():
            raise errors.AlreadyExistsError(f"{location.url!r} already exists")
        location.parent.make_directories()
        file = Output(location, mode.replace("x", "w"))
        file.held = not autocommit
        return file

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **_: Any
    ) -> Any:
        if start is None and end is None:
            return bytes(self.locate(path).read()[0])
        with self.locate(path).open() as file:
            span = range(file.size)[start:end]
            data = bytearray(len(span))
            file.read_into(span.start, memoryview(data))
        return bytes(data)

    def pipe_file(self, path: Any, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        location = self.locate(path)
        if self._intrans or (mode == "create" and not location.can(Ability.CREATE_IF_ABSENT)):
            super().pipe_file(path, value, mode=mode)
            return
        location.parent.make_directories()
        location.write(value, expect=ABSENT if mode == "create" else None)

    # Directories and deleting.

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        directory = self.locate(path)
        if not exist_ok and directory.find():
            raise errors.AlreadyExistsError(f"{directory.url!r} already exists")
        trees.make_directory(directory)

    def mkdir(
        self, path: Any, create_parents: bool = True, exist_ok: bool = False, **_: Any
    ) -> None:
        if not create_parents:
            self.locate(path).parent.stat()
        self.makedirs(path, exist_ok)

    def rmdir(self, path: Any) -> None:
        trees.delete_empty_directory(self.locate(path))

    def rm_file(self, path: Any) -> None:
        gfile.remove(self.locate(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        lister = self._for_one_call()
        found = [self.locate(name) for name in lister.expand_path(path)]
        directories_only = isinstance(path, str) and path.endswith("/")
        if directories_only:  # `expand_path` forgets the slash.
            found = [location for location in found if lister.isdir(location.path)]
            if not found:
                raise errors.NotFoundError(f"no directory matches {path!r}")
        if recursive and maxdepth is not None:
            for root in found:
                trees.check_may_empty(root)
            stats = self._reached(path, maxdepth)
            if directories_only:
                inside = tuple(root.backend.join(root.path, "") for root in found)
                stats = [stat for stat in stats if stat.path.startswith(inside)]
            delete_files([found[0].at(stat.path) for stat in stats if not stat.is_directory])
            return
        for are_files, run in groupby(found, lambda location: bool(lister._known(location))):
            if are_files:
                delete_files(list(run))
            elif recursive:
                for location in run:  # One may have gone with the one before.
                    if location is found[0] or location.find():
                        gfile.rmtree(location)
            else:
                listing.map_requests(gfile.remove, list(run), found[0])

    def _reached(self, path: Any, maxdepth: int) -> list[Stat]:
        """Describe what lies within `maxdepth`, without following links as fsspec's walk does."""
        found = [self.locate(name) for name in self.expand_path(path, True, maxdepth)]
        stats = listing.map_requests(Location.stat, found, found[0])
        return trees.not_behind_links(found[0], stats)

    # Copying. fsspec works out what goes where, one file at a time; the files then move at once.

    def get_file(
        self, rpath: Any, lpath: Any = None, callback: Any = None, *more: Any, **options: Any
    ) -> None:
        if isinstance(lpath, str | os.PathLike):
            _copy_or_plan(self.locate(rpath), _on_disk(lpath), callback, options)
        else:
            super().get_file(rpath, lpath, Callback.as_callback(callback), *more, **options)

    def put_file(
        self, lpath: Any, rpath: Any, callback: Any = None, mode: str = "overwrite", **options: Any
    ) -> None:
        if mode == "create" and self.exists(rpath):
            raise errors.AlreadyExistsError(f"{self.locate(rpath).url!r} already exists")
        _copy_or_plan(_on_disk(lpath), self.locate(rpath), callback, options)

    def cp_file(self, path1: Any, path2: Any, **options: Any) -> None:
        _copy_or_plan(self.locate(path1), self.locate(path2), None, options)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = None,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs, lister = self._plan("get", rpath, lpath, recursive, maxdepth=maxdepth, **options)
        copy_pairs(pairs, lister._stat_to_download, callback)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = None,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs, _ = self._plan("put", lpath, rpath, recursive, maxdepth=maxdepth, **options)
        copy_pairs(pairs, Location.stat, callback)

    def copy(self, *arguments: Any, **options: Any) -> None:
        pairs, lister = self._plan("copy", *arguments, **options)
        copy_pairs(pairs, lister._stat)

    def _plan(
        self, method: str, *arguments: Any, **options: Any
    ) -> tuple[list[Pair], "FileSystem"]:
        """Return what fsspec's own `method` would copy, and the filesystem that listed it."""
        lister = self._for_one_call()
        pairs: list[Pair] = []
        getattr(AbstractFileSystem, method)(lister, *arguments, **options, planned=pairs)
        return pairs, lister

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """Copy, and then delete only what was copied."""
        if self._strip_protocol(path1) == self._strip_protocol(path2):
            return
        pairs, lister = self._plan("copy", path1, path2, recursive, maxdepth)
        if not pairs and isinstance(path1, str) and not recursive and self.isdir(path1):
            raise errors.FailedPreconditionError(f"{path1!r} is a directory: pass recursive=True")
        stats = copy_pairs(real_moves(pairs), lister._stat)
        if stats and recursive and maxdepth is not None:
            reached = {stat.path for stat in self._reached(path1, maxdepth)}
            stats = [stat for stat in stats if stat.path in reached]
        if stats:
            trees.delete_listed(pairs[0][0], stats, keep_occupied=True)


def _describe(stat: Stat) -> dict[str, Any]:
    return {
        "name": stat.path,
        "size": stat.size,
        "type": "directory" if stat.is_directory else "file",
        "mtime": stat.mtime_ns / 1e9,
        "version": stat.version,
        "islink": stat.is_link,
    }


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _on_disk(path: Any) -> Location:
    return registry.locate(os.path.abspath(path))


def _copy_or_plan(
    source: Location, target: Location, callback: Any, options: dict[str, Any]
) -> None:
    def update(done: int, total: int) -> None:
        if callback:
            callback.set_size(total)
            callback.absolute_update(done)

    if (planned := options.get("planned")) is not None:
        planned.append((source, target))
        return
    with progress.watch(update):
        copy_pairs([(source, target)], Location.stat)
