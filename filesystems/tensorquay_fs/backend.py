"""The contract between Tensorquay and a store.

A backend only speaks its store's protocol. Retries, parallelism, buffering and globbing are added
above it, so a backend tries each request once, and raises `UnavailableError` or
`DeadlineExceededError` where another try might work. It may raise our errors or plain `OSError`s.

A path is a URL without its `scheme://`. A backend is used from many threads at once, and goes on
being used in a forked child.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

from tensorquay_fs.errors import UnimplementedError

CONTRACT_VERSION = 1
MIB = 1 << 20

Chunk: TypeAlias = bytes | bytearray | memoryview
"""Contiguous bytes. A memoryview has one dimension and one-byte items."""

ABSENT = "<absent>"
"""As `expect`: the version of a file that does not exist."""


class Ability(enum.Flag):
    """What a backend can do beyond the five required methods. The conformance suite checks each."""

    NONE = 0
    PARALLEL_PARTS = enum.auto()
    """An upload takes its parts at once, in any order, and takes a failed one again."""
    ATOMIC_COMMIT = enum.auto()
    """Until the commit, readers see the old file, whole. An abort or a crash leaves it so."""
    CREATE_IF_ABSENT = enum.auto()
    """`create` honours `expect=ABSENT`."""
    REPLACE_IF_UNCHANGED = enum.auto()
    """`create` honours `expect=version`, and `stat` and the listings give versions."""
    PINNED_READS = enum.auto()
    """A reader never returns bytes of a later version: it keeps to its own, or raises."""
    DIRECTORIES = enum.auto()
    """Directories are real: a file needs its parent, which outlives it. Implies `MKDIR`."""
    MKDIR = enum.auto()
    RENAME = enum.auto()
    APPEND = enum.auto()
    COPY = enum.auto()
    COPY_PARTS = enum.auto()
    RECURSIVE_LIST = enum.auto()
    LIST_UPLOADS = enum.auto()
    DELETE_TREE = enum.auto()


@dataclass(frozen=True)
class Limits:
    """How transfers should be cut up for a store."""

    concurrency: int = 8
    """Requests in flight for one transfer."""
    read_size: int = 16 * MIB
    min_read_size: int = MIB
    part_size: int = 16 * MIB
    """Reads and parts shrink from their size towards their minimum, to keep all workers busy."""
    min_part_size: int = MIB
    """Applies to every part but the last."""
    max_part_size: int = 1 << 62
    max_parts: int = 1 << 62
    delete_batch: int = 1
    """How many paths `delete_files` takes at once."""
    remote: bool = True
    """Whether requests wait on a network, so that reading ahead and listing in parallel pay."""
    small_concurrency: int = 0
    """Requests in flight where each moves little and mostly waits, if more than `concurrency`."""

    @property
    def small_workers(self) -> int:
        return max(self.small_concurrency, self.concurrency)


class Stat(NamedTuple):
    """What is known of a file or a directory."""

    path: str
    size: int = 0
    mtime_ns: int = 0
    is_directory: bool = False
    version: str | None = None
    """Differs whenever the contents differ. For a directory: of an empty object with its name."""
    is_link: bool = False
    """Set for a symbolic link. The other fields describe its target."""


class OpenUpload(NamedTuple):
    """An upload that was neither committed nor aborted. Its writer may still be alive."""

    path: str
    handle: str
    mtime_ns: int
    """When it began or, where the store tells, when it was last written to."""


@dataclass(frozen=True)
class Part:
    """A run of a file's bytes. Iterating gives its chunks, and may be done again from the start.

    A chunk is valid only until the next one is asked for.
    """

    number: int
    """Counts from 0, in the order of the file."""
    offset: int
    size: int
    chunks: Callable[[int, int], Iterable[Chunk]]
    """Gives the file's bytes between two offsets."""

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.chunks(self.offset, self.offset + self.size))

    def to_bytes(self) -> bytes:
        """Copy the part into one piece, for clients that accept nothing else."""
        return b"".join([bytes(chunk) for chunk in self])


class Stream(Protocol):
    """The bytes of one range, in order. `io.BytesIO` and binary files qualify."""

    def readinto(self, out: memoryview, /) -> int | None:
        """Fill the start of `out` and return how many bytes that was, or 0 at the end."""

    def close(self) -> None: ...


class Reader(ABC):
    """An open file."""

    def __init__(self, stat: Stat) -> None:
        self.stat = stat

    @abstractmethod
    def stream(self, offset: int, size: int) -> Stream:
        """Start reading a range that is not empty and lies within `stat.size`. Thread-safe.

        Nobody reads past `size`. Raises `AbortedError` if the file was replaced meanwhile.
        """

    def close(self) -> None:  # noqa: B027
        """Release what the reader holds."""


class Upload(ABC):
    """A file being written. It ends in `commit` or `abort`; a finalizer never commits."""

    @abstractmethod
    def write(self, part: Part) -> None:
        """Store a part, which is never empty.

        Without `PARALLEL_PARTS`, parts come one at a time and in order, and a failure is final.
        A part may be kept until `commit` only if it is the whole of the size given to `create`.
        """

    def write_from(self, number: int, source: Stat, span: range) -> None:
        """`COPY_PARTS`: like `write`, for a range of one version of a file in the same store."""
        raise UnimplementedError("this store cannot copy parts")

    @abstractmethod
    def commit(self) -> None:
        """Publish the file, durably.

        Raises `AlreadyExistsError` if it was expected to be absent and is not, and `AbortedError`
        if it is no longer at the expected version. It is called again after `UnavailableError`,
        and should then succeed if the earlier call had in fact taken effect.
        """

    @abstractmethod
    def abort(self) -> None:
        """Discard what was written. After a commit that took effect, leave the file alone."""


class Backend(ABC):
    """A store. Its constructor's keyword arguments are the options that users can set."""

    contract_version: ClassVar[int]
    """A plugin states, as a literal number, the `CONTRACT_VERSION` that it was written for."""
    environment: ClassVar[tuple[str, ...]] = ()
    """The variables that configure it. When one changes, the registry makes a new instance."""
    abilities: Ability = Ability.NONE
    limits: Limits = Limits()
    on_disk = False
    """Whether its paths are the operating system's, with a working directory and links."""

    @abstractmethod
    def stat(self, path: str) -> Stat:
        """Describe a file or a directory. Only a store that answered may say `NotFoundError`."""

    @abstractmethod
    def list(self, path: str) -> Iterable[Stat]:
        """Describe a directory's children, in any order. `NotFoundError` if there is none such."""

    @abstractmethod
    def open(self, path: str) -> Reader:
        """Open a file for ranged reads."""

    @abstractmethod
    def create(self, path: str, size: int | None, expect: str | None) -> Upload:
        """Begin a file of `size` bytes, if that is known, replacing any other at the commit.

        `expect` is `None` unless the backend declares `CREATE_IF_ABSENT` or `REPLACE_IF_UNCHANGED`.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file. For a missing one, either raise `NotFoundError` or do nothing."""

    # Each of these belongs to an ability.

    def mkdir(self, path: str) -> None:
        """`MKDIR`: make one directory. If it exists, raise `AlreadyExistsError` or do nothing."""
        raise UnimplementedError("this store has no directories of its own")

    def rmdir(self, path: str) -> None:
        """`MKDIR`: remove an empty directory, or what `mkdir` wrote to mark it."""
        raise UnimplementedError("this store has no directories of its own")

    def delete_tree(self, path: str) -> None:
        """`DELETE_TREE`: remove a directory with everything in it, following no link."""
        raise UnimplementedError("this store cannot delete a tree at once")

    def rename(self, source: str, target: str) -> None:
        """`RENAME`: move a file or a directory in one step, replacing a file at `target`."""
        raise UnimplementedError("this store cannot rename")

    def append(self, path: str, data: Chunk) -> None:
        """`APPEND`: add to the end of a file, making it if need be. Never retried."""
        raise UnimplementedError("this store cannot append")

    def copy(self, source: Stat, target: str) -> None:
        """`COPY`: copy one whole version of a file within the store, as atomically as `create`."""
        raise UnimplementedError("this store cannot copy")

    def list_recursive(self, path: str) -> Iterable[Stat]:
        """`RECURSIVE_LIST`: every file below `path`, and each directory there that `mkdir` made.

        If `path` is no directory, either raise as `list` does or give nothing.
        """
        raise UnimplementedError("this store cannot list recursively")

    def list_uploads(self, path: str, prefix: str) -> Iterable[OpenUpload]:
        """`LIST_UPLOADS`: open uploads into the directory `path`, to names with this prefix."""
        raise UnimplementedError("this store cannot list open uploads")

    def abort_upload(self, upload: OpenUpload) -> None:
        """`LIST_UPLOADS`: discard an open upload, so that its writer's commit fails."""
        raise UnimplementedError("this store cannot list open uploads")

    # These work as they are. Override them where the store has a faster or a different way.

    def stat_file(self, path: str) -> Stat:
        """Like `stat`, but a directory may be called missing if it would take another request."""
        return self.stat(path)

    def list_small_tree(self, path: str) -> Sequence[Stat] | None:
        """Like `list_recursive`, if a single request shows the whole tree."""
        return None

    def marker(self, path: str) -> str | None:
        """Name the file that marks a directory, if deleting it is all that `rmdir` does."""
        return None

    def list_prefix(self, path: str, prefix: str) -> Iterable[Stat]:
        """Like `list`, for names that start with `prefix`. A missing directory may give nothing."""
        return (stat for stat in self.list(path) if self.split(stat.path)[1].startswith(prefix))

    def list_names(self, path: str, prefix: str) -> Iterable[tuple[str, bool]]:
        """Like `list` or `list_prefix`, but only each name and whether it is a directory."""
        stats = self.list_prefix(path, prefix) if prefix else self.list(path)
        return ((self.split(stat.path)[1], stat.is_directory) for stat in stats)

    def open_start(self, path: str, size: int) -> tuple[Reader, Stream | None]:
        """Open a file and, if one request can do both, start reading its first `size` bytes."""
        return self.open(path), None

    def delete_files(self, paths: Sequence[str]) -> None:
        """Delete up to `limits.delete_batch` files. If that is above 1, missing ones are fine."""
        for path in paths:
            self.delete(path)

    def batch(self, paths: Sequence[str]) -> AbstractContextManager[object]:
        """Around the writing of these small files, whose commits may wait until the block ends."""
        return nullcontext()

    def disk_path(self, path: str) -> str | None:
        """Give the operating system's name for a path, if that lies on this machine's disks."""
        return path if self.on_disk else None

    def diagnose(self) -> Iterable[str]:
        """For `tensorquay doctor`: problems with the set-up, each saying what to fix."""
        return ()

    def normalize(self, path: str) -> str:
        """Clean a path as a user typed it. Other methods get only paths that came through here."""
        root = "/" if path.startswith("/") else ""
        return root + "/".join(name for name in path.split("/") if name not in ("", "."))

    def join(self, path: str, name: str) -> str:
        return path + name if path.endswith("/") or not path else f"{path}/{name}"

    def split(self, path: str) -> tuple[str, str]:
        """Return the parent and the last name. A root is its own parent, and has no name."""
        parent, slash, name = path.rpartition("/")
        return parent or slash, name
