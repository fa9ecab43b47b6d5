"""A bundle's index: what each tensor is, and where its bytes lie."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from tensorquay.bundle import boxes, slices, table
from tensorquay.bundle.boxes import Box, Shape
from tensorquay_core import dtypes
from tensorquay_core.dtypes import DType
from tensorquay_core.schemas.bundle_pb2 import BundleEntry, BundleHeader
from tensorquay_core.schemas.tensor_pb2 import TensorShapeProto
from tensorquay_fs import errors

BLOCK_SIZE = 1 << 20
"""Tensors are checksummed and moved in blocks of this size, which stay in the processor's cache."""
MAX_INDEX_SIZE = 1 << 30
MAX_RANK = 32
_FORMAT_VERSION = 1
_BLOCK_SIZES = {1 << power for power in range(12, 23)}


@dataclass(slots=True)
class Entry:
    """A stored tensor. A sliced one has `pieces`, and no bytes of its own."""

    dtype: DType
    shape: Shape
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int | None = None
    """Masked. `None` in formats that have no checksums."""
    block_crcs: bytes = b""
    block_size: int = BLOCK_SIZE
    pieces: Sequence[tuple[Box, "Entry"]] = ()
    blocks_read: dict[int, tuple[int, int]] | None = None
    """Set by a reader that will read it all, part by part, before it trusts any. With no
    `block_crcs`, the read that completes it then checks the whole."""

    def parts(self) -> Sequence[tuple[Box, "Entry"]]:
        """Return the pieces, of which an unsliced tensor has one."""
        return self.pieces or [(boxes.whole(self.shape), self)]


@dataclass
class Index:
    entries: Mapping[str, Entry]
    num_shards: int
    description: bytes = b""
    save_id: bytes = b""
    big_endian: bool = False

    def encode(self) -> bytearray:
        header = BundleHeader(
            num_shards=self.num_shards,
            version={"producer": _FORMAT_VERSION},
            save_id=self.save_id,
            tree=self.description,
        )
        rows = [(b"", header.SerializeToString())]
        message = BundleEntry()  # Filling one again takes half the time of making one.
        for name, entry in self.entries.items():
            key = encode_name(name)
            if not entry.pieces:
                rows.append((key, _encode_tensor(entry, message)))
                continue
            sliced = BundleEntry(slices=[slices.from_box(box) for box, _ in entry.pieces])
            rows.append((key, _encode_tensor(entry, message) + sliced.SerializeToString()))
            for extents, (_, piece) in zip(sliced.slices, entry.pieces, strict=True):
                rows.append((slices.piece_key(key, extents), _encode_tensor(piece, message)))
        rows.sort()
        encoded = table.build(rows)
        if len(encoded) > MAX_INDEX_SIZE:
            raise errors.ResourceExhaustedError(
                f"the index would take {len(encoded)} bytes, and the limit is {MAX_INDEX_SIZE}. "
                "Store bulky Python values as arrays"
            )
        return encoded

    @classmethod
    def decode(cls, data: bytes | bytearray, url: str) -> "Index":
        try:
            rows = iter(table.Table(len(data), lambda at, size: data[at : at + size]))
            key, value = next(rows, (None, b""))
            if key != b"":
                raise ValueError("it has no header")
            header = BundleHeader.FromString(value)
            version = header.version
            if version.min_consumer > _FORMAT_VERSION or _FORMAT_VERSION in version.bad_consumers:
                raise errors.UnimplementedError(f"{url!r} is in a newer format than this reads")
            entries = _decode_entries(rows)
        except (ValueError, DecodeError) as error:
            raise errors.DataLossError(f"the index {url!r} is damaged: {error}") from error
        return cls(entries, header.num_shards, header.tree, header.save_id, header.big_endian)


def encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decode_name(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def checked_shape(proto: TensorShapeProto) -> Shape:
    return possible_shape(tuple(dim.size for dim in proto.dim))


def possible_shape(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 58:
        raise ValueError(f"the shape {shape[: MAX_RANK + 1]} is impossible")
    return shape


@functools.lru_cache(maxsize=4096)
def _encode_type(dtype: DType, shape: Shape, shard: int) -> bytes:
    dims = TensorShapeProto(dim=[{"size": size} for size in shape]).SerializeToString()
    return BundleEntry(dtype=dtype.as_datatype_enum, shape=dims, shard_id=shard).SerializeToString()


@functools.lru_cache(maxsize=4096)
def _decode_type(number: int, encoded_shape: bytes) -> tuple[DType, Shape, range]:
    """Return a dtype, a shape, and the stored sizes that go with them."""
    dtype, shape = (
        dtypes.as_dtype(number),
        checked_shape(TensorShapeProto.FromString(encoded_shape)),
    )
    if dtype is dtypes.resource:
        raise ValueError("a resource cannot be stored")
    if dtype.numpy.hasobject:
        return dtype, shape, range(math.prod(shape), 1 << 62)
    size = math.prod(shape) * dtype.numpy.itemsize
    return dtype, shape, range(size, size + 1)


def _encode_tensor(entry: Entry, place: BundleEntry) -> bytes:
    """`place` is scratch space. Messages that follow one another are read as one."""
    place.offset, place.size, place.crc32c = entry.offset, entry.size, entry.crc or 0
    encoded = _encode_type(entry.dtype, entry.shape, entry.shard) + place.SerializeToString()
    if entry.block_crcs:
        blocks = BundleEntry(block_size=entry.block_size, block_crc32c=entry.block_crcs)
        return encoded + blocks.SerializeToString()
    return encoded


def _decode_entries(rows: Iterable[tuple[bytes, bytes]]) -> dict[str, Entry]:
    entries, piece_rows, message = {}, {}, BundleEntry()
    for key, value in rows:
        if not key or key[0] == slices.PIECE_MARK:  # They sort before their tensors' own rows.
            piece_rows[key] = value
            continue
        name = decode_name(key)
        try:
            message.ParseFromString(value)
            is_sliced = not message.size and message.slices
            entries[name] = _sliced(key, message, piece_rows) if is_sliced else _whole(message)
        except (ValueError, DecodeError) as error:
            raise ValueError(f"{name!r}: {error}") from error
    return entries


def _whole(message: BundleEntry) -> Entry:
    dtype, shape, sizes = _decode_type(message.dtype, message.shape)
    offset, size = message.offset, message.size
    if size not in sizes:
        raise ValueError(f"{size} bytes cannot hold {dtype.name} of shape {shape}")
    if offset < 0:
        raise ValueError("its offset is negative")
    entry = Entry(dtype, shape, message.shard_id, offset, size, message.crc32c)
    if size > 4096 and message.block_size:
        entry.block_size, entry.block_crcs = message.block_size, message.block_crc32c
        blocks = -(-size // entry.block_size)
        if entry.block_size not in _BLOCK_SIZES or len(entry.block_crcs) != 4 * blocks:
            raise ValueError("its block checksums do not fit its size")
    return entry


def _sliced(key: bytes, message: BundleEntry, rows: dict[bytes, bytes]) -> Entry:
    dtype, shape, _ = _decode_type(message.dtype, message.shape)
    pieces = []
    for extents in message.slices:
        box, value = slices.to_box(extents, shape), rows.get(slices.piece_key(key, extents))
        if value is None or not boxes.fits(box, shape):
            raise ValueError(f"its piece {box} is missing or lies outside it")
        piece = _whole(BundleEntry.FromString(value))
        if piece.dtype is not dtype or piece.shape != boxes.shape_of(box):
            raise ValueError(f"its piece {box} has another type or shape")
        pieces.append((box, piece))
    return Entry(dtype, shape, pieces=pieces)
