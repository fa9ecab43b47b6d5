"""V1 checkpoints, from before 2017: tables whose values hold the tensors themselves."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError

from tensorquay.bundle import boxes, slices
from tensorquay.bundle.boxes import Box
from tensorquay.bundle.fetch import damaged
from tensorquay.bundle.index import Entry, checked_shape, encode_name
from tensorquay.bundle.stored import Stored, Want, assign, pieces_wanted
from tensorquay.bundle.table import Table
from tensorquay_core import dtypes
from tensorquay_core.schemas.bundle_pb2 import V1Record
from tensorquay_core.tensor_protos import listed_values
from tensorquay_fs import Location, errors
from tensorquay_fs.transfer.download import OpenFile

_MOST_ELEMENTS_PER_BYTE = 64  # Each takes a byte or more, before compression.


class V1Checkpoint(Stored):
    format = "V1"

    def __init__(self, prefix: Location, files: Sequence[Location]) -> None:
        self.prefix, self._locations = prefix, files
        self.entries: dict[str, Entry] = {}
        self._files = contextlib.ExitStack()
        self._tables: list[Table] = []
        self._piece_keys: list[bytes] = []  # An entry's offset is its place in this list.
        try:
            for file in files:
                self._add(self._files.enter_context(file.open()))
        except BaseException:
            self.close()
            raise

    def file_of(self, shard: int) -> Location:
        return self._locations[shard]

    def check(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._check_tiling(key)

    def fill(self, wants: Iterable[Want]) -> None:
        wants = list(wants)
        self.check(want.key for want in wants)
        for key, out, box in wants:
            for piece, inside in pieces_wanted(self.entries[key], box):
                try:
                    record = self._tables[piece.shard].get(self._piece_keys[piece.offset])
                    if record is None:
                        raise ValueError("a piece is missing")
                    proto = V1Record.FromString(record).data.data
                    values = listed_values(proto, piece.dtype).reshape(piece.shape)
                except (ValueError, DecodeError) as error:
                    raise damaged(key, self.file_of(piece.shard).url, error) from error
                if out is not None:
                    assign(out, inside, values)

    def close(self) -> None:
        self._files.close()

    def _add(self, file: OpenFile) -> None:
        def read(offset: int, size: int) -> bytearray:
            data = bytearray(size)
            file.read_into(offset, memoryview(data))
            return data

        try:
            table = Table(file.size, read)
            contents = V1Record.FromString(table.get(b"") or b"")
            if not contents.HasField("meta"):
                raise ValueError("it has no list of tensors")
            for tensor in contents.meta.tensor:
                dtype, shape = dtypes.as_dtype(tensor.type), checked_shape(tensor.shape)
                entry = self.entries.setdefault(tensor.name, Entry(dtype, shape))
                if (entry.dtype, entry.shape) != (dtype, shape) or not tensor.slice:
                    raise ValueError(f"{tensor.name!r} has no pieces, or two types or shapes")
                entry.pieces = [*entry.pieces, *self._pieces(tensor, entry, file.size)]
        except (ValueError, DecodeError) as error:
            raise errors.DataLossError(
                f"{file.url!r} is damaged or is not a checkpoint: {error}"
            ) from error
        self._tables.append(table)

    def _pieces(
        self, tensor: V1Record.Tensor, entry: Entry, file_size: int
    ) -> Iterator[tuple[Box, Entry]]:
        room = _MOST_ELEMENTS_PER_BYTE * file_size
        for extents in tensor.slice:
            box = slices.to_box(extents, entry.shape)
            if not boxes.fits(box, entry.shape) or (room := room - boxes.volume(box)) < 0:
                raise ValueError(f"a piece of {tensor.name!r} lies outside it or the file")
            size = boxes.volume(box) * entry.dtype.numpy.itemsize
            yield (
                box,
                Entry(
                    entry.dtype, boxes.shape_of(box), len(self._tables), len(self._piece_keys), size
                ),
            )
            self._piece_keys.append(slices.piece_key(encode_name(tensor.name), extents))
