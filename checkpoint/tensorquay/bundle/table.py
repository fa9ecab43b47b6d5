"""The sorted key-value table that holds an index, in LevelDB's layout.

    table    data blocks, an empty meta block, a block of handles to the data blocks, footer
    block    entries, uint32 restart offsets, their uint32 count; then a type byte and a CRC
    entry    varints (bytes shared with the last key, key rest, value size), key rest, value
    handle   varints (offset, size without type byte and CRC)
    footer   the meta block's handle, the handle block's handle, zeros up to 40 bytes, magic

Damage raises `ValueError`, which the caller turns into an error that names the file.
"""

import bisect
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence

from tensorquay.bundle import varints
from tensorquay.bundle.checksums import crc32c, mask

MAGIC = bytes.fromhex("57fb808b247547db")
MAX_KEY_SIZE = 1 << 16
_FOOTER_SIZE, _TRAILER_SIZE = 48, 5
_PLAIN, _SNAPPY = 0, 1
_ENTRIES_PER_BLOCK, _ENTRIES_PER_RESTART = 2048, 16
# No honest block grows more than this much: Snappy cannot, and keys restart every 16 entries.
_LARGEST_GROWTH = 64

Rows = Sequence[tuple[bytes, bytes]]


def build(rows: Rows) -> bytearray:
    """Encode rows that are sorted by their unique keys."""
    table = bytearray()

    def add_block(rows: Rows) -> bytes:
        start, restarts, size = len(table), [], varints.encode
        for first in range(0, len(rows) or 1, _ENTRIES_PER_RESTART):
            restarts.append(len(table) - start)
            group = rows[first : first + _ENTRIES_PER_RESTART]
            table.extend(
                b"".join([b"\0%b%b%b%b" % (size(len(k)), size(len(v)), k, v) for k, v in group])
            )
        table.extend(struct.pack(f"<{len(restarts)}IIB", *restarts, len(restarts), _PLAIN))
        table.extend(struct.pack("<I", mask(crc32c(table[start:]))))
        return size(start) + size(len(table) - start - _TRAILER_SIZE)

    blocks = [rows[at : at + _ENTRIES_PER_BLOCK] for at in range(0, len(rows), _ENTRIES_PER_BLOCK)]
    handles = [(block[-1][0], add_block(block)) for block in blocks]
    footer = add_block([]) + add_block(handles)
    table.extend(footer.ljust(_FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC)
    return table


class Table:
    """Reads a table of `size` bytes a block at a time, through `read(offset, size)`."""

    def __init__(self, size: int, read: Callable[[int, int], bytes | bytearray]) -> None:
        self._read, self._end = read, size - _FOOTER_SIZE
        footer = read(self._end, _FOOTER_SIZE) if self._end >= 0 else b""
        if not footer.endswith(MAGIC):
            raise ValueError("it does not end as a table does, so it is cut short or not one")
        _, after_meta = _handle(footer, 0)
        handles = self._block(_handle(footer, after_meta)[0])
        self._last_keys = [key for key, _ in handles]
        self._spans = [_handle(handle, 0)[0] for _, handle in handles]
        if any(a.stop > b.start for a, b in zip(self._spans, self._spans[1:], strict=False)):
            raise ValueError("its blocks overlap")
        self._recent: tuple[int, dict[bytes, bytes]] = (-1, {})

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        return itertools.chain.from_iterable(map(self._block, self._spans))

    def get(self, key: bytes) -> bytes | None:
        number = bisect.bisect_left(self._last_keys, key)
        if number == len(self._spans):
            return None
        recent = self._recent
        if recent[0] != number:
            recent = self._recent = number, dict(self._block(self._spans[number]))
        return recent[1].get(key)

    def _block(self, span: range) -> Rows:
        if span.stop + _TRAILER_SIZE > self._end:
            raise ValueError("a block lies outside it")
        stored = memoryview(self._read(span.start, len(span) + _TRAILER_SIZE))
        kind, crc = struct.unpack("<BI", stored[-_TRAILER_SIZE:])
        if mask(crc32c(stored[:-4])) != crc:
            raise ValueError(f"the block at byte {span.start} fails its checksum")
        if kind not in (_PLAIN, _SNAPPY):
            raise ValueError(f"the block at byte {span.start} has the unknown type {kind}")
        body = stored[:-_TRAILER_SIZE]
        return _entries(bytes(body) if kind == _PLAIN else _unsnap(body))


def _handle(data: bytes | bytearray, at: int) -> tuple[range, int]:
    offset, at = varints.decode(data, at)
    size, at = varints.decode(data, at)
    return range(offset, offset + size), at


def _unsnap(body: memoryview) -> bytes:
    import cramjam

    if varints.decode(body, 0)[0] > _LARGEST_GROWTH * len(body):
        raise ValueError("a compressed block claims an impossible size")
    try:
        return bytes(cramjam.snappy.decompress_raw(body))
    except cramjam.DecompressionError as error:
        raise ValueError(f"a compressed block is malformed: {error}") from error


def _entries(block: bytes) -> Rows:
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    rows, key, at = [], b"", 0
    allowance = _LARGEST_GROWTH * len(block) + (1 << 24)
    while at < end:
        shared, rest, size = block[at : at + 3]
        if (shared | rest | size) < 128:
            at += 3
        else:
            shared, at = varints.decode(block, at)
            rest, at = varints.decode(block, at)
            size, at = varints.decode(block, at)
            allowance -= shared
            if shared + rest > MAX_KEY_SIZE or allowance < 0:
                raise ValueError("its keys are too long")
        value_at = at + rest
        key = key[:shared] + block[at:value_at] if shared else block[at:value_at]
        at = value_at + size
        rows.append((key, block[value_at:at]))
    if at != end:
        raise ValueError("an entry runs past the end of its block")
    return rows
