"""Reads stored bytes into arrays, with few and parallel requests, checking each block."""

import bisect
import itertools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorquay.bundle import boxes, checksums
from tensorquay.bundle.boxes import Box
from tensorquay.bundle.checksums import crc32c, mask
from tensorquay.bundle.index import BLOCK_SIZE, Entry
from tensorquay.bundle.shards import SMALL
from tensorquay.bundle.sources import byte_view
from tensorquay_fs import Limits, errors
from tensorquay_fs.transfer import progress
from tensorquay_fs.transfer.download import OpenFile, RangeCursor, plan_reads
from tensorquay_fs.transfer.parallel import parallel_map

_NOTHING = memoryview(b"")
START, STOP = operator.itemgetter(0), operator.itemgetter(1)


class Destination(Protocol):
    """Where values go: a NumPy array, or anything that can be assigned to in boxes.

    It is assigned from many threads, and must have copied the values when it returns.
    """

    def __setitem__(self, index: Any, values: NDArray[Any], /) -> None: ...


class Job:
    """One stored piece, and who wants which part of it."""

    __slots__ = ("crcs", "entry", "key", "wants")

    def __init__(self, key: str, entry: Entry) -> None:
        self.key, self.entry = key, entry
        self.wants: list[tuple[Box | None, Destination]] = []
        """Each destination's box in the piece's coordinates. It may reach outside the piece, and
        is `None` if it is exactly the piece. With no wants, the piece is only checked."""
        self.crcs = {} if entry.blocks_read is None else entry.blocks_read
        """The size and checksum of each block that has been read, by its offset in the piece."""

    def blocks(self) -> Iterator[range]:
        """Give the blocks that have to be read. Without checksums of their own, that is all."""
        entry, step, item = self.entry, self.entry.block_size, self.entry.dtype.numpy.itemsize
        wanted = [box for box, _ in self.wants if box is not None]
        divisible = entry.block_crcs or entry.crc is None or entry.blocks_read is not None
        if len(wanted) < max(len(self.wants), 1) or not divisible:
            return (range(at, min(at + step, entry.size)) for at in range(0, entry.size, step))
        starts = set()
        for box in wanted:
            inside = boxes.overlap(box, boxes.whole(entry.shape))
            span = boxes.flat_span(inside, entry.shape) if inside else range(0)
            for at in range(span.start * item // step * step, span.stop * item, step):
                held = boxes.covering(at // item, min(at + step, entry.size) // item, entry.shape)
                if any(boxes.overlap(box, part) for part in held):
                    starts.add(at)
        return (range(at, min(at + step, entry.size)) for at in sorted(starts))

    def spans(self) -> list["Span"]:
        key, entry, at = self.key, self.entry, self.entry.offset
        if entry.size > SMALL:
            return [(at + b.start, at + b.stop, key, entry, self) for b in self.blocks()]
        return [(at, at + entry.size, key, entry, self)] if entry.size else []

    def direct(self) -> tuple[int, memoryview]:
        """Return the destination's own memory, if stored bytes can be read straight into it, and
        the offset in the piece that it starts at. Otherwise the memory is empty."""
        entry, start = self.entry, 0
        box, out = self.wants[0] if len(self.wants) == 1 else (None, None)
        if not isinstance(out, np.ndarray) or out.dtype != entry.dtype.numpy:
            return 0, _NOTHING
        if box is not None:
            inside = boxes.overlap(box, boxes.whole(entry.shape))
            if not inside or len(span := boxes.flat_span(inside, entry.shape)) != boxes.volume(
                inside
            ):
                return 0, _NOTHING
            out, start = out[boxes.as_index(boxes.within(inside, box))], span.start * out.itemsize
        return (start, byte_view(out)) if out.flags.c_contiguous else (0, _NOTHING)

    def deliver(self, block: range, data: memoryview) -> None:
        """Copy a block's values to everyone who wants some of them."""
        values = np.frombuffer(data, self.entry.dtype.numpy)
        self.scatter(block.start // values.itemsize, values)

    def __setitem__(self, _: Any, values: NDArray[Any], /) -> None:
        """Deliver the whole piece."""
        self.scatter(0, values.reshape(-1))

    def scatter(self, first: int, values: NDArray[Any]) -> None:
        """Deliver the values from the row-major position `first` on."""
        for held in boxes.covering(first, first + len(values), self.entry.shape):
            count = boxes.volume(held)
            part, values = values[:count].reshape(boxes.shape_of(held)), values[count:]
            for box, out in self.wants:
                if box is None:
                    out[boxes.as_index(held)] = part
                elif (shared := boxes.overlap(box, held)) is not None:
                    here, there = boxes.within(shared, held), boxes.within(shared, box)
                    out[boxes.as_index(there)] = part[boxes.as_index(here)]


Span: TypeAlias = tuple[int, int, str, Entry, Any]
"""Where a small piece, or a block of a large one, starts and stops in its file. Then its key, its
entry, and its `Job` or, for a small one, any `Destination` of all of it."""


class Fetch:
    """Runs jobs whose pieces are known to lie within their files."""

    def __init__(
        self,
        borrow: Callable[[int], AbstractContextManager[OpenFile]],
        limits: Limits,
        big_endian: bool,
    ) -> None:
        self._borrow, self._limits, self._big_endian = borrow, limits, big_endian
        # Threads that each take and drop the GIL for every small tensor only slow each other.
        self._batching = threading.Lock()

    def run(self, jobs: Iterable[Job], small: Mapping[int, list[Span]]) -> None:
        """`small` has, by shard, the spans of the pieces that have no job."""
        by_shard, requests = defaultdict(list, small), []
        for job in jobs:
            by_shard[job.entry.shard] += job.spans()
        total = sum(sum(map(STOP, spans)) - sum(map(START, spans)) for spans in by_shard.values())
        for spans in by_shard.values():
            spans.sort(key=START)
            runs = plan_reads(list(map(START, spans)), list(map(STOP, spans)), total, self._limits)
            requests += [spans[run.start : run.stop] for run in runs]
        progress.report(planned=sum(spans[-1][1] - spans[0][0] for spans in requests))
        parallel_map(self._request, requests, self._limits.concurrency, remote=self._limits.remote)

    def _request(self, spans: list[Span]) -> None:
        position, size = spans[0][0], spans[-1][1] - spans[0][0]
        # Its pages are touched only if something has to be staged.
        staging = np.empty(min(size, max(BLOCK_SIZE, *(s[1] - s[0] for s in spans))), np.uint8).data
        with self._borrow(spans[0][3].shard) as file, file.cursor(position, size) as cursor:
            for large, group in itertools.groupby(spans, lambda s: s[3].size > SMALL and s[4]):
                if large:
                    self._read_blocks(large, list(group), cursor, staging, file.url)
                else:
                    self._read_small(list(group), cursor, staging, file.url)
        progress.report(done=size)

    def _read_blocks(
        self, job: Job, spans: list[Span], cursor: RangeCursor, staging: memoryview, url: str
    ) -> None:
        entry = job.entry
        direct_start, direct = (0, _NOTHING) if self._big_endian else job.direct()
        for start, stop, *_ in spans:
            cursor.skip_to(start, staging)
            block = range(start - entry.offset, stop - entry.offset)
            first, last = block.start - direct_start, block.stop - direct_start
            in_place = first >= 0 and last <= len(direct)
            data = direct[first:last] if in_place else staging[: len(block)]
            cursor.fill(data)
            if entry.crc is not None and not self._passes(job, block, crc32c(data)):
                raise damaged(job.key, url)
            if job.wants and not in_place:
                job.deliver(block, self._native(entry, data))

    def _passes(self, job: Job, block: range, crc: int) -> bool:
        """Check a block, and the whole piece once all its blocks are in."""
        entry = job.entry
        if entry.block_crcs:
            at = 4 * (block.start // entry.block_size)
            if entry.block_crcs[at : at + 4] != crc.to_bytes(4, "little"):
                return False
            if job.wants:  # Only a verification goes on to the checksum that TensorFlow reads.
                return True
        if job.crcs.setdefault(block.start, (len(block), crc))[1] != crc:
            return False
        if len(job.crcs) * entry.block_size < entry.size:
            return True
        return mask(checksums.join(run for _, run in sorted(job.crcs.items()))) == entry.crc

    def _read_small(
        self, spans: list[Span], cursor: RangeCursor, staging: memoryview, url: str
    ) -> None:
        first, swapped = 0, self._big_endian
        while first < len(spans):
            base = spans[first][0]
            last = bisect.bisect_right(spans, base + BLOCK_SIZE, first, key=STOP)
            cursor.skip_to(base, staging)
            cursor.fill(staging[: spans[last - 1][1] - base])
            with self._batching:
                for start, stop, key, entry, out in spans[first:last]:
                    data = staging[start - base : stop - base]
                    if mask(crc32c(data)) != entry.crc and entry.crc is not None:
                        raise damaged(key, url)
                    if swapped:
                        self._native(entry, data)
                    out[...] = np.ndarray(entry.shape, entry.dtype.numpy, data)
            first = last

    def _native(self, entry: Entry, data: memoryview) -> memoryview:
        if self._big_endian:
            stored = entry.dtype.numpy
            width = stored.itemsize // 2 if stored.kind == "c" else stored.itemsize
            np.frombuffer(data, f"u{width}").byteswap(inplace=True)
        return data


def damaged(key: str, url: str, reason: object = "it fails its checksum") -> errors.DataLossError:
    return errors.DataLossError(f"the tensor {key!r} in {url!r} is damaged: {reason}")
