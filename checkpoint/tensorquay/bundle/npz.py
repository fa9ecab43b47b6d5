"""Reads NumPy's .npz: a zip of .npy files, plain or deflated. Nothing is ever unpickled.

A member has one checksum. The first read passes over all of it and leaves bookmarks, each with the
checksum so far, between which later reads can start and stop and still be checked.
"""

import bisect
import contextlib
import io
import math
import struct
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tensorquay.bundle import boxes
from tensorquay.bundle.boxes import Box, Shape
from tensorquay.bundle.fetch import Destination, Job, damaged
from tensorquay.bundle.index import BLOCK_SIZE, Entry, possible_shape
from tensorquay.bundle.stored import Stored, Want, assign
from tensorquay_core import dtypes
from tensorquay_fs import Location, errors
from tensorquay_fs.transfer import progress
from tensorquay_fs.transfer.download import OpenFile
from tensorquay_fs.transfer.parallel import parallel_map, split
from tensorquay_fs.transfer.read_ahead import BufferedFile

_LOCAL_HEADER = struct.Struct("<26xHH")  # Ends in the lengths of the name and of the extra field.
_LONGEST_START = 1 << 14  # NumPy refuses headers of over 10,000 bytes.
_DEFLATED_CHUNK = 1 << 15
_MOST_INFLATION = 1032
_MOST_INFLATERS = 512  # A bookmark in deflated data holds some 70 kB.
_DAMAGE = (ValueError, TypeError, SyntaxError, TokenError, RecursionError, zlib.error)


class _Bookmark(NamedTuple):
    offset: int
    """In the zip file."""
    crc: int
    inflater: Any


class _Decoder:
    """Gives a member's bytes, from a bookmark to an offset in the zip file."""

    def __init__(self, file: OpenFile, start: _Bookmark, stop: int) -> None:
        self._offset, self.crc, self._stop = start.offset, start.crc, stop
        self._inflater = start.inflater and start.inflater.copy()
        self._cursor = file.cursor(start.offset, stop - start.offset)

    def bookmark(self) -> _Bookmark:
        return _Bookmark(self._offset, self.crc, self._inflater and self._inflater.copy())

    def read(self, size: int) -> bytearray:
        data = bytearray() if self._inflater else self._fetch(size)
        while self._inflater and len(data) < size:
            more = self._inflater.unconsumed_tail or self._fetch(_DEFLATED_CHUNK)
            inflated = self._inflater.decompress(more, size - len(data))
            if self._inflater.eof or not (more or inflated):
                return self._finish(data + inflated, size)
            data += inflated
        return self._finish(data, size)

    def close(self) -> None:
        self._cursor.close()

    def _fetch(self, most: int) -> bytearray:
        data = bytearray(min(most, self._stop - self._offset))
        self._cursor.fill(memoryview(data))
        self._offset += len(data)
        return data

    def _finish(self, data: bytearray, size: int) -> bytearray:
        if len(data) < size:
            raise ValueError("it ends early")
        self.crc = zlib.crc32(data, self.crc)
        return data


class _Transposed(NamedTuple):
    out: Destination

    def __setitem__(self, index: Any, values: NDArray[Any], /) -> None:
        self.out[(*index[-2::-1], ...)] = values.T


class _Member:
    def __init__(self, file: OpenFile, info: zipfile.ZipInfo, inflated_stride: int) -> None:
        self._file, self._lock = file, threading.Lock()
        self._deflated = info.compress_type == zipfile.ZIP_DEFLATED
        if info.flag_bits & 1 or not (self._deflated or info.compress_type == zipfile.ZIP_STORED):
            raise errors.UnimplementedError(f"{file.url!r} is encrypted, or unusually compressed")
        self._stride = inflated_stride if self._deflated else BLOCK_SIZE
        local = bytearray(_LOCAL_HEADER.size)
        file.read_into(info.header_offset, memoryview(local))
        self._start = info.header_offset + len(local) + sum(_LOCAL_HEADER.unpack(local))
        self._end = _Bookmark(self._start + info.compress_size, info.CRC, None)
        self._bookmarks: list[_Bookmark] = []

        with self._decoding(None, min(self._end.offset, self._start + _LONGEST_START)) as decoder:
            start = decoder.read(min(len(npy.MAGIC_PREFIX), info.file_size))
            self._is_array = info.filename.endswith(".npy") or start == npy.MAGIC_PREFIX
            if self._is_array:
                shape, self._by_column, self._dtype = _read_header(start, decoder)
            else:  # NumPy gives any other file as bytes.
                shape, self._by_column, self._dtype = (info.file_size,), False, np.dtype("u1")
        if self._dtype.hasobject:
            raise errors.InvalidArgumentError("it is pickled, and loading it could run any code")
        size = math.prod(possible_shape(shape)) * self._dtype.itemsize
        self._header_size = info.file_size - size
        room = info.compress_size * (_MOST_INFLATION if self._deflated else 1)
        fits = info.file_size <= room and self._end.offset <= file.size and self._dtype.itemsize
        if not (fits and self._is_array <= self._header_size < _LONGEST_START):
            raise ValueError(f"{info.compress_size} bytes cannot hold the shape {shape}")
        dtype = dtypes.as_dtype(self._dtype) if self._is_array else dtypes.string
        self.entry = Entry(dtype, shape if self._is_array else (), 0, self._start, size)

    def fill(self, key: str, wants: list[tuple[Box | None, Destination]]) -> None:
        entry = self.entry
        shape = entry.shape[::-1] if self._by_column else entry.shape
        if entry.dtype is dtypes.string:
            stored = b"".join(data for _, data in self._blocks(range(entry.size)))
            values = self._text(stored, shape) if self._is_array else np.array(stored, object)
            for box, out in wants:
                assign(out, box, values)
            return
        job = Job(key, Entry(entry.dtype, shape, size=entry.size))
        for box, out in wants:
            job.wants.append(
                (box and box[::-1], _Transposed(out)) if self._by_column else (box, out)
            )
        starts = [block.start for block in job.blocks()] or [0]
        wanted = range(starts[0], min(starts[-1] + 1, entry.size))
        with contextlib.closing(self._blocks(wanted)) as blocks:  # It may hold the lock.
            for block, data in blocks:
                values = np.frombuffer(data, self._dtype).astype(entry.dtype.numpy, copy=False)
                job.deliver(block, values.view(np.uint8).data)

    def _text(self, stored: bytes, shape: Shape) -> NDArray[Any]:
        text = np.frombuffer(stored, self._dtype).reshape(shape)
        text = text.T if self._by_column else text
        return (text if self._dtype.kind == "S" else np.char.encode(text)).astype(object)

    def _blocks(self, wanted: range) -> Generator[tuple[range, bytearray], None, None]:
        """Give at least the wanted bytes of the array. Raises at the end if they were damaged."""
        with self._lock:
            if not self._bookmarks:
                found: list[_Bookmark] = []
                yield from self._between(None, self._end, range(self.entry.size), found)
                self._bookmarks = [*found, self._end] if len(found) > 1 else []
                return
        places = range(0, self.entry.size, self._stride)
        first, last = wanted.start // self._stride, bisect.bisect_left(places, wanted.stop)
        span = range(places[first], min(last * self._stride, self.entry.size))
        yield from self._between(self._bookmarks[first], self._bookmarks[last], span, [])

    def _between(
        self, start: _Bookmark | None, stop: _Bookmark, span: range, found: list[_Bookmark]
    ) -> Iterator[tuple[range, bytearray]]:
        with self._decoding(start, stop.offset) as decoder:
            if start is None:
                decoder.read(self._header_size)
            progress.report(planned=len(span))
            for run in split(len(span), BLOCK_SIZE):
                block = span[run.start : run.stop]
                if start is None and block.start % self._stride == 0:
                    found.append(decoder.bookmark())
                yield block, decoder.read(len(block))
                progress.report(done=len(block))
            if decoder.crc != stop.crc:
                raise ValueError("it fails its checksum")

    def _decoding(self, start: _Bookmark | None, stop: int) -> contextlib.closing[_Decoder]:
        if start is None:
            inflater = zlib.decompressobj(-zlib.MAX_WBITS) if self._deflated else None
            start = _Bookmark(self._start, 0, inflater)
        return contextlib.closing(_Decoder(self._file, start, stop))


def _read_header(start: bytearray, decoder: Any) -> tuple[Shape, bool, np.dtype[Any]]:
    major, _ = npy.read_magic(io.BytesIO(start + decoder.read(npy.MAGIC_LEN - len(start))))
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    return read(decoder)


class Npz(Stored):
    format = "npz"

    def __init__(self, file: Location) -> None:
        self.prefix, self._file = file, file.open()
        try:
            infos = _directory(file)
            inflated = sum(info.file_size for info in infos.values())
            stride = (1 + inflated // (_MOST_INFLATERS * BLOCK_SIZE)) * BLOCK_SIZE

            def open_member(key: str) -> _Member:
                with self._reporting(key):
                    return _Member(self._file, infos[key], stride)

            members = parallel_map(open_member, list(infos), self._workers)
        except BaseException:
            self.close()
            raise
        self._members = dict(zip(infos, members, strict=True))
        self.entries = {key: member.entry for key, member in self._members.items()}

    def file_of(self, shard: int) -> Location:
        return self.prefix

    def check(self, keys: Iterable[str]) -> None:
        """Opening has checked them all."""

    def fill(self, wants: Iterable[Want]) -> None:
        by_key = defaultdict[str, list[tuple[Box | None, Destination]]](list)
        for key, out, box in wants:
            if box is None or boxes.volume(box):
                by_key[key] += [(box, out)] if out is not None else []

        def fill_member(key: str) -> None:
            with self._reporting(key):
                self._members[key].fill(key, by_key[key])

        parallel_map(fill_member, list(by_key), self._workers)

    def close(self) -> None:
        self._file.close()

    @property
    def _workers(self) -> int:
        return self.prefix.backend.limits.concurrency

    @contextlib.contextmanager
    def _reporting(self, key: str) -> Iterator[None]:
        try:
            yield
        except errors.InvalidArgumentError as error:
            raise errors.InvalidArgumentError(
                f"cannot read {key!r} in {self.prefix.url!r}: {error}"
            ) from error
        except (*_DAMAGE, errors.OutOfRangeError) as error:
            raise damaged(key, self.prefix.url, error) from error


def _directory(file: Location) -> dict[str, zipfile.ZipInfo]:
    try:
        with BufferedFile(file) as raw, zipfile.ZipFile(raw) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        if isinstance(error.__context__, errors.OpError):  # zipfile hides the store's failure.
            raise error.__context__ from None
        raise errors.DataLossError(f"{file.url!r} is damaged or is not .npz: {error}") from error
    files = {info.filename: info for info in infos if info.filename[-1:] != "/"}
    return {
        name if (stem := name.removesuffix(".npy")) in files else stem: info
        for name, info in files.items()
    }
