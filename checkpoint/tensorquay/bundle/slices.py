"""How the pieces of a sliced tensor are written down and keyed in a table."""

from tensorquay.bundle.boxes import Box, Shape
from tensorquay_core.schemas.tensor_pb2 import TensorSliceProto

PIECE_MARK = 0
"""Starts the key of each piece, and of nothing else."""


def to_box(extents: TensorSliceProto, shape: Shape) -> Box:
    """Raises `ValueError` if the ranks differ."""
    return tuple(
        range(axis.start, axis.start + axis.length) if axis.HasField("length") else range(size)
        for axis, size in zip(extents.extent, shape, strict=True)
    )


def from_box(box: Box) -> TensorSliceProto:
    extents = TensorSliceProto()
    for axis in box:
        extents.extent.add(start=axis.start, length=len(axis))
    return extents


def piece_key(name: bytes, extents: TensorSliceProto) -> bytes:
    """Return a piece's key. It depends on how the extents are spelled, not only on their box."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = len(extents.extent)
    rank_size = (rank.bit_length() + 7) // 8
    key = b"%c%b\0\x01%c%b" % (PIECE_MARK, escaped, rank_size, rank.to_bytes(rank_size, "big"))
    for axis in extents.extent:
        key += _ordered(axis.start) + _ordered(axis.length if axis.HasField("length") else -1)
    return key


def _ordered(value: int) -> bytes:
    """Encode a signed number so that the bytes sort as the numbers do."""
    size = (~value if value < 0 else value).bit_length() // 7 + 1
    top_bits = ((1 << size) - 1) << (7 * size)
    return ((value % (1 << 8 * size)) ^ top_bits).to_bytes(size, "big")
