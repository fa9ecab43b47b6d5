"""An open checkpoint, whatever its format, and the one that keeps raw bytes in shard files."""

import contextlib
import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tensorquay.bundle import boxes, names, strings
from tensorquay.bundle.boxes import Box, Shape
from tensorquay.bundle.checksums import mask
from tensorquay.bundle.fetch import STOP, Destination, Fetch, Job, Span, damaged
from tensorquay.bundle.index import MAX_INDEX_SIZE, Entry, Index
from tensorquay.bundle.shards import SMALL
from tensorquay_core import dtypes
from tensorquay_fs import Location, Stat, errors
from tensorquay_fs.transfer.download import OpenFile
from tensorquay_fs.transfer.parallel import parallel_map

_MOST_OPEN_FILES = 128
_HUGE_PAGE = 2 << 20


class Replaced(errors.AbortedError):
    """The checkpoint was overwritten while it was being read."""


class Want(NamedTuple):
    """A tensor, or a box of it, and where it goes. With no destination it is only checked."""

    key: str
    out: Destination | None
    box: Box | None = None


class Stored(ABC):
    """Thread-safe. Opening one reads only its index."""

    prefix: Location
    entries: Mapping[str, Entry]
    description: bytes = b""
    format: str

    @abstractmethod
    def file_of(self, shard: int) -> Location: ...

    @abstractmethod
    def check(self, keys: Iterable[str]) -> None:
        """Make sure that these tensors' bytes exist. Call it before allocating room for them."""

    @abstractmethod
    def fill(self, wants: Iterable[Want]) -> None:
        """Read and verify tensors, converting to each destination's type. Variants go, as one
        object, into an object array of no axes. On failure, destinations may be partly written."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, keys: Sequence[str]) -> list[Any]:
        """Return whole tensors as new arrays, or as `Variant`s."""
        self.check(keys)
        entries = [self.entries[key] for key in keys]
        arrays = list(map(allocate, entries))
        self.fill(map(Want, keys, arrays))
        return list(map(unwrap, entries, arrays))

    def _check_tiling(self, key: str) -> None:
        entry = self.entries[key]
        if not boxes.tiles((box for box, _ in entry.pieces), entry.shape):
            raise damaged(key, self.prefix.url, "its pieces overlap or leave a gap")


def allocate(entry: Entry, shape: Shape | None = None) -> NDArray[Any]:
    """Make room for a tensor, or for a part of it."""
    if entry.dtype is dtypes.variant:
        return np.empty((), object)
    shape, holder = entry.shape if shape is None else shape, entry.dtype.numpy
    if (size := math.prod(shape) * holder.itemsize) < _HUGE_PAGE or holder.hasobject:
        return np.empty(shape, holder)
    # First touching memory costs more than reading the file, and far less in huge pages. NumPy
    # asks for those, but gets them only where the block covers one whole.
    block = np.empty(size + _HUGE_PAGE, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    block.resize(start + size, refcheck=False)
    return block[start:].view(holder).reshape(shape)


def unwrap(entry: Entry, out: Any) -> Any:
    return out[()] if entry.dtype is dtypes.variant else out


def assign(out: Destination, box: Box | None, values: NDArray[Any]) -> None:
    """Copy a piece's values to a destination whose box, in the piece's coordinates, is `box`."""
    if box is None:
        out[...] = values
    elif (shared := boxes.overlap(box, boxes.whole(values.shape))) is not None:
        out[boxes.as_index(boxes.within(shared, box))] = values[boxes.as_index(shared)]


def pieces_wanted(entry: Entry, box: Box | None) -> Iterator[tuple[Entry, Box | None]]:
    """Give each piece that holds some of `box`, with `box` in that piece's coordinates."""
    box = boxes.whole(entry.shape) if box is None else box
    for held, piece in entry.parts():
        if boxes.overlap(box, held) is not None:
            yield piece, None if box == held else boxes.within(box, held)


class ShardedFiles(Stored):
    """Tensors whose bytes lie, row-major, at known offsets in a set of files."""

    def __init__(
        self,
        prefix: Location,
        entries: Mapping[str, Entry],
        file_of: Callable[[int], Location],
        index: Stat,
        big_endian: bool = False,
    ) -> None:
        """`index` is the file that the entries came from, as it was then."""
        self.prefix, self.entries = prefix, entries
        self._file_of, self._index, self._big_endian = file_of, index, big_endian
        self._tiled: set[str] = set()
        self._sizes: dict[int, int] = {}
        self._open: dict[int, OpenFile] | None = {}
        self._lock = threading.Lock()

    def file_of(self, shard: int) -> Location:
        return self._file_of(shard)

    def check(self, keys: Iterable[str]) -> None:
        furthest = defaultdict[int, tuple[int, str]](lambda: (0, ""))
        for key in keys:
            entry = self.entries[key]
            if entry.pieces and key not in self._tiled:
                self._check_tiling(key)
                self._tiled.add(key)
            for piece in [piece for _, piece in entry.pieces] if entry.pieces else (entry,):
                if piece.size and (stop := piece.offset + piece.size) > furthest[piece.shard][0]:
                    furthest[piece.shard] = stop, key

        def check_shard(shard: int) -> None:
            stop, key = furthest[shard]
            if shard not in self._sizes:
                with self._borrow(shard, key) as file:
                    self._sizes[shard] = file.size
            if stop > (size := self._sizes[shard]):
                reason = f"the file has {size} bytes, and the tensor ends at byte {stop}"
                raise damaged(key, self.file_of(shard).url, reason)

        with self._noticing_replacement():
            unknown = len(furthest.keys() - self._sizes.keys())
            parallel_map(
                check_shard, list(furthest), min(unknown, self.prefix.backend.limits.concurrency)
            )

    def fill(self, wants: Iterable[Want]) -> None:
        jobs: dict[int, Job] = {}
        # By shard. Most of a large tree's tensors are these, which need no job of their own.
        small, to_check = defaultdict[int, list[Span]](list), []
        for key, out, box in wants:
            entry = self.entries[key]
            is_small = 0 < entry.size <= SMALL and not entry.dtype.numpy.hasobject
            if is_small and box is None and out is not None:
                small[entry.shard].append(
                    (entry.offset, entry.offset + entry.size, key, entry, out)
                )
                continue
            to_check.append(key)
            whole = box is None and not entry.pieces
            for piece, inside in ((entry, None),) if whole else pieces_wanted(entry, box):
                job = jobs.get(id(piece)) or jobs.setdefault(id(piece), Job(key, piece))
                if out is not None:
                    job.wants.append((inside, out))
        self.check(to_check + [max(spans, key=STOP)[2] for spans in small.values()])
        encoded = {job: _raw_job(job) for job in jobs.values() if job.entry.dtype.numpy.hasobject}
        with self._noticing_replacement():
            fetch = Fetch(self._borrow, self.prefix.backend.limits, self._big_endian)
            fetch.run([encoded.get(job, job) for job in jobs.values()], small)
            while encoded:
                self._decode(*encoded.popitem())

    def close(self) -> None:
        with self._lock:
            files, self._open = self._open or {}, None
        for file in files.values():
            file.close()

    def _decode(self, job: Job, raw: Job) -> None:
        entry, stored = job.entry, np.asarray(raw.wants.pop()[1]).data
        if entry.dtype is dtypes.string:
            for first, run in self._strings(job, stored):
                job.scatter(first, run)
            return
        variant = strings.Variant(entry.shape, bytes(stored))
        with self._reporting(job):
            if mask(variant.checksum()) != entry.crc:
                raise ValueError("it fails its checksum")
        for box, out in job.wants:
            assign(out, box, np.array(variant, object))

    def _strings(self, job: Job, stored: memoryview) -> Iterator[tuple[int, NDArray[Any]]]:
        count, crc = math.prod(job.entry.shape), job.entry.crc or 0
        with self._reporting(job):
            yield from strings.decode_runs(stored, count, crc, self._big_endian)

    @contextlib.contextmanager
    def _reporting(self, job: Job) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise damaged(job.key, self.file_of(job.entry.shard).url, error) from error

    @contextlib.contextmanager
    def _borrow(self, shard: int, key: str | None = None) -> Iterator[OpenFile]:
        if self._open is None:
            raise errors.FailedPreconditionError(f"{self.prefix.url!r} was closed")
        try:
            if kept := self._open.get(shard):
                yield kept
                return
            file = self.file_of(shard).open()
            with self._lock:
                if self._open is not None and len(self._open) < _MOST_OPEN_FILES:
                    kept = self._open.setdefault(shard, file)
            with contextlib.nullcontext(file) if kept is file else file:
                yield file
        except errors.NotFoundError as error:
            holding = f", which holds the tensor {key!r}," if key else ""
            raise errors.DataLossError(
                f"the shard {self.file_of(shard).url!r}{holding} is missing"
            ) from error

    @contextlib.contextmanager
    def _noticing_replacement(self) -> Iterator[None]:
        """What looks like damage is not, if the index has since been deleted or replaced."""
        try:
            yield
        except (errors.DataLossError, errors.AbortedError) as error:
            now, then = self.prefix.at(self._index.path).find(), self._index
            if now is None:
                raise errors.NotFoundError(
                    f"{self.prefix.url!r} was deleted while it was being read"
                ) from error
            same = now.version == then.version and (now.version or now.mtime_ns == then.mtime_ns)
            if not same or isinstance(error, errors.AbortedError):
                raise Replaced(
                    f"{self.prefix.url!r} was overwritten while it was being read"
                ) from error
            raise


def _raw_job(job: Job) -> Job:
    """Return the job of fetching the bytes of a string or variant tensor, to be checked later."""
    entry = job.entry
    raw = Job(job.key, Entry(dtypes.uint8, (entry.size,), entry.shard, entry.offset, entry.size))
    raw.wants.append((None, np.empty(entry.size, np.uint8)))
    return raw


class Bundle(ShardedFiles):
    format = "tensor bundle"

    def __init__(self, prefix: Location) -> None:
        file = prefix + names.INDEX_SUFFIX
        try:
            data, stat = file.read(MAX_INDEX_SIZE)
        except errors.AbortedError as error:
            raise Replaced(str(error)) from error
        index = Index.decode(data, file.url)
        self.description = index.description
        super().__init__(
            prefix,
            index.entries,
            lambda shard: names.shard_file(prefix, shard, index.num_shards),
            stat,
            index.big_endian,
        )
