"""Lays tensors out in a shard file, and checksums their bytes as they stream past."""

import bisect
import itertools
import struct
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorquay.bundle import boxes, checksums
from tensorquay.bundle.boxes import Box, Shape
from tensorquay.bundle.checksums import crc32c, mask
from tensorquay.bundle.index import BLOCK_SIZE, Entry
from tensorquay.bundle.sources import Source
from tensorquay_fs import errors
from tensorquay_fs.backend import Chunk

SMALL = 1 << 16
"""Tensors up to this size are moved in batches: copying them costs less than a system call."""


class Piece(NamedTuple):
    """A tensor to store under `key` or, with `box`, that part of a tensor of `full_shape`."""

    key: str
    source: Source
    box: Box | None = None
    full_shape: Shape = ()


class Shard:
    """The contents of one file. Ask for `entries` once all its bytes have been through `chunks`."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._sources: list[Source] = []
        self._positions: list[int] = []
        seen: dict[Hashable, int] = {}
        for piece in pieces:
            source, position = piece.source, len(self._sources)
            if source.size > SMALL:
                position = seen.setdefault(source.identity(), position)
            if position == len(self._sources):
                self._sources.append(source)
            self._positions.append(position)
        self._edges = [0, *itertools.accumulate([source.size for source in self._sources])]
        self.size = self._edges[-1]
        self._crcs = [0] * len(self._sources)
        # For each large source, the size and checksum of each run, by its offset.
        self._runs = defaultdict[int, dict[int, tuple[int, int]]](dict)
        # Threads that each take and drop the GIL for every small tensor only slow each other.
        self._batching = threading.Lock()

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        edges, position = self._edges, bisect.bisect_right(self._edges, start) - 1
        while start < stop:
            offset = edges[position]
            if self._sources[position].size > SMALL:
                yield from self._large(
                    position, start - offset, min(stop, edges[position + 1]) - offset
                )
                position += 1
            else:
                batch, position = self._batch(position, min(stop, start + BLOCK_SIZE))
                yield memoryview(batch)[start - offset : stop - offset]
            start = edges[position]

    def entries(self, shard: int) -> Iterator[tuple[Piece, Entry]]:
        for piece, position in zip(self._pieces, self._positions, strict=True):
            source, crc, block_crcs = piece.source, self._crcs[position], b""
            if source.dtype.numpy.hasobject:
                crc = source.checksum()
            elif source.size > SMALL:
                crc, block_crcs = _join_runs(self._runs[position], source.size)
            offset = self._edges[position]
            yield (
                piece,
                Entry(
                    source.dtype, source.shape, shard, offset, source.size, mask(crc), block_crcs
                ),
            )

    def _batch(self, first: int, stop: int) -> tuple[bytes, int]:
        """Join small sources from `first` until byte `stop`. Also returns the next position."""
        sources = self._sources[first : bisect.bisect_left(self._edges, stop, first)]
        with self._batching:
            small = itertools.takewhile(lambda source: source.size <= SMALL, sources)
            batch = [source.to_bytes() for source in small]
            self._crcs[first : first + len(batch)] = [crc32c(data) for data in batch]
            return b"".join(batch), first + len(batch)

    def _large(self, position: int, start: int, stop: int) -> Iterator[Chunk]:
        runs = self._runs[position]
        for chunk in self._sources[position].chunks(start, stop):
            rest = memoryview(chunk)
            while rest:
                run = rest[: BLOCK_SIZE - start % BLOCK_SIZE]
                runs[start] = len(run), crc32c(run)
                yield run  # While it is still in the cache.
                rest, start = rest[len(run) :], start + len(run)
        if start != stop:
            raise errors.InternalError(f"a tensor gave its bytes up to {start}, not {stop}")


def _join_runs(runs: dict[int, tuple[int, int]], size: int) -> tuple[int, bytes]:
    """Return a tensor's checksum and, if it has several blocks, theirs."""
    blocks, at = [], 0
    while at in runs:
        start, inside = at, []
        while at in runs and at < start + BLOCK_SIZE:
            inside.append(runs[at])
            at += runs[at][0]
        blocks.append((at - start, checksums.join(inside)))
    if at != size:
        raise errors.InternalError(f"the store took only {at} of a tensor's {size} bytes in a row")
    packed = struct.pack(f"<{len(blocks)}I", *(crc for _, crc in blocks))
    return checksums.join(blocks), packed if len(blocks) > 1 else b""


def gather_entries(stored: Iterable[tuple[Piece, Entry]]) -> dict[str, Entry]:
    """Put the pieces of each sliced tensor under one entry. Uses only their keys and boxes."""
    entries: dict[str, Entry] = {}
    sliced = defaultdict[str, list[tuple[Box, Entry]]](list)
    for (key, _, box, full_shape), entry in stored:
        if box is None or box == boxes.whole(full_shape):
            entries[key] = entry
        else:
            sliced[key].append((box, entry))
            entries[key] = Entry(entry.dtype, full_shape, pieces=sliced[key])
    return entries
